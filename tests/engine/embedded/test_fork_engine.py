"""Unregistered models: the state is computed once, and transformers' cache is forked."""

import threading

import pytest

import levsgl
from levsgl.engine.base import CacheScope
from levsgl.engine.embedded.fork_engine import ForkEngine
from levsgl.engine.embedded.fork_runner import ForkRunner
from levsgl.engine.embedded.plain_engine import PlainEngine
from tests.support.data import NOUL, QUESTIONS, STATE, build_nouls, generate_prose
from tests.support.models import (
    LONGROPE_THRESHOLD,
    UNFORKABLE_ARCHITECTURES,
    UNREGISTERED_ARCHITECTURES,
    ReferenceModel,
)
from tests.support.trees import assert_engine_matches, generate_branches, generate_tokens

CPU_OPTIONS = {"calibration": False, "device": "cpu"}
GPT2_TOKEN_BYTES = 2 * 2 * 32 * 4
"""Keys and values, in 2 layers of hidden size 32, in float32."""
CACHE_TOKEN_COUNT = 1000


@pytest.fixture
def decider(tiny_model_directory):
    cache_gib = CACHE_TOKEN_COUNT * GPT2_TOKEN_BYTES / 2**30
    with levsgl.load(tiny_model_directory("gpt2"), cache_gib=cache_gib, **CPU_OPTIONS) as decider:
        yield decider


@pytest.fixture(scope="module")
def reference(tiny_model_directory):
    return ReferenceModel(tiny_model_directory("gpt2"))


def count_computed_tokens(engine, prompts):
    return sum(engine.score(prompts, CacheScope()).result().computed_token_counts)


def record_steps(engine, on_step=lambda: None):
    """Return a list that gets the batch size, padded length and cached bytes of each step."""
    steps = []

    def record_step(_, args):
        steps.append((*args[0].shape, engine.cache.used_bytes))
        on_step()

    engine.runner.model.register_forward_pre_hook(record_step)
    return steps


@pytest.mark.parametrize("architecture", UNREGISTERED_ARCHITECTURES)
def test_cold_and_cached_states_match_a_plain_forward(tiny_model_directory, architecture):
    reference = ReferenceModel(tiny_model_directory(architecture))
    state = f"{STATE} {generate_prose(150)}"
    with levsgl.load(tiny_model_directory(architecture), **CPU_OPTIONS) as decider:
        assert isinstance(decider.engine, ForkEngine)
        decider.engine.max_batched_tokens = 120
        cold_result, cached_result = (decider.system_one(state, QUESTIONS) for _ in range(2))
    reference.assert_matches(cold_result)
    reference.assert_matches(cached_result)
    cold_token_count = cold_result.usage.x_computed_tokens
    prefix_length = len(cold_result.trace.branches[0].prefix)
    assert prefix_length < cold_token_count <= 1.05 * cold_result.usage.input_tokens
    assert cached_result.usage.x_computed_tokens == cold_token_count - prefix_length


@pytest.mark.parametrize("architecture", UNREGISTERED_ARCHITECTURES)
def test_common_prefix_of_short_suffixes_is_computed_once(tiny_model_directory, architecture):
    with levsgl.load(tiny_model_directory(architecture), **CPU_OPTIONS) as decider:
        result = decider.system_one(STATE, build_nouls(12))
    ReferenceModel(tiny_model_directory(architecture)).assert_matches(result)
    assert result.usage.x_computed_tokens <= result.usage.input_tokens


@pytest.mark.parametrize("architecture", UNREGISTERED_ARCHITECTURES)
def test_empty_and_multi_step_prefixes_and_suffixes_match_a_plain_forward(
    tiny_model_directory, architecture
):
    reference = ReferenceModel(tiny_model_directory(architecture))
    prompts = [
        *generate_branches((), [1, 5, 70]),
        *generate_branches(generate_tokens(1, 1), [0, 2]),
        *generate_branches(generate_tokens(31, 2), [0, 1, 1, 9, 31, 65]),
        # The prompts on this prefix are on both sides of LongRoPE's threshold.
        *generate_branches(generate_tokens(LONGROPE_THRESHOLD - 5, 3), [6, 2, 9, 5]),
    ]
    with levsgl.load(tiny_model_directory(architecture), **CPU_OPTIONS) as decider:
        decider.engine.max_batched_tokens = 30
        steps = record_steps(decider.engine)
        for _ in range(2):
            assert_engine_matches(decider.engine, reference, prompts)
    assert max(batch_size * length for batch_size, length, _ in steps) == 30


def test_vocabulary_normalization_matches_a_plain_forward(decider, reference):
    [prompt] = generate_branches(generate_tokens(20), [4])
    prompt = prompt._replace(normalize_over_vocabulary=True)
    [logprobs] = decider.engine.score([prompt], CacheScope()).result().logprobs
    expected = reference.compute_logprobs(prompt.prefix + prompt.suffix)[-1, prompt.label_token_ids]
    assert logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_thousands_of_branches_do_not_exceed_the_cache_budget(decider):
    steps = record_steps(decider.engine)
    prompts = generate_branches(generate_tokens(10), [2] * 2000)
    assert count_computed_tokens(decider.engine, prompts) == 10 + 2 * 2000
    max_batch_size = max(batch_size for batch_size, _, _ in steps)
    assert max_batch_size == CACHE_TOKEN_COUNT // 4 // 12


def test_least_recently_used_state_is_evicted(decider):
    requests = [generate_branches(generate_tokens(400, seed), [3]) for seed in range(3)]
    computed_token_counts = [
        count_computed_tokens(decider.engine, requests[i]) for i in (0, 1, 0, 2, 0, 1)
    ]
    assert computed_token_counts == [403, 403, 3, 403, 3, 403]


def test_state_larger_than_the_cache_is_computed_once_and_not_retained(decider, reference):
    prompts = generate_branches(generate_tokens(1200), [3, 4, 5])
    outputs = [assert_engine_matches(decider.engine, reference, prompts) for _ in range(2)]
    assert [sum(output.computed_token_counts) for output in outputs] == [1212, 1212]


def test_concurrent_requests_compute_each_state_once_within_the_cache_budget(decider):
    decider.engine.max_batched_tokens = 100
    is_submitted = threading.Event()
    steps = record_steps(decider.engine, lambda: is_submitted.wait(60))
    futures = [
        decider.engine.score(generate_branches(generate_tokens(300, seed), [3]), CacheScope())
        for seed in (0, 0, 1, 2, 3, 4, 5)
    ]
    is_submitted.set()
    assert sum(sum(future.result().computed_token_counts) for future in futures) == 6 * 300 + 7 * 3
    assert max(used_bytes for _, _, used_bytes in steps) <= decider.engine.cache.capacity_bytes


def test_cancelled_request_stops_and_preserves_cached_tokens(decider):
    decider.engine.max_batched_tokens = 100
    is_started, is_cancelled = threading.Event(), threading.Event()
    record_steps(decider.engine, lambda: (is_started.set(), is_cancelled.wait(60)))
    prompts = generate_branches(generate_tokens(500), [3])
    future = decider.engine.score(prompts, CacheScope())
    is_started.wait(60)
    future.cancel()
    is_cancelled.set()
    assert count_computed_tokens(decider.engine, prompts) == 403


def test_failed_step_preserves_the_cached_state(decider, reference):
    prompts = generate_branches(generate_tokens(50), [3, 4])
    count_computed_tokens(decider.engine, prompts)
    last_layer = decider.engine.runner.model.transformer.h[-1]
    with (
        last_layer.register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(levsgl.EngineError, match="division by zero"),
    ):
        count_computed_tokens(decider.engine, prompts[:1])
    assert assert_engine_matches(decider.engine, reference, prompts).computed_token_counts == [3, 4]


def test_partitions_share_no_cached_state(decider):
    prompts = generate_branches(generate_tokens(50), [3])
    outputs = [
        decider.engine.score(prompts, CacheScope(cache_salt)).result() for cache_salt in "aba"
    ]
    assert [output.computed_token_counts for output in outputs] == [[53], [53], [3]]


def test_pinned_state_is_evicted_only_after_release(decider, reference):
    def force_cache_eviction():
        for seed in range(3):
            decider.system_one(generate_prose(400, seed + 1), NOUL)

    document = generate_prose(400)
    with decider.pin(document) as pinned_state:
        force_cache_eviction()
        result = pinned_state.system_one(QUESTIONS)
        reference.assert_matches(result)
        assert result.usage.x_computed_tokens <= sum(
            len(branch.suffix) for branch in result.trace.branches
        )
        with pytest.raises(levsgl.QuotaError, match="release a pin"):
            decider.pin(generate_prose(400, 99))
    force_cache_eviction()
    usage = decider.system_one(document, QUESTIONS).usage
    assert usage.x_computed_tokens > 400


@pytest.mark.parametrize("architecture", UNFORKABLE_ARCHITECTURES)
def test_unforkable_model_runs_one_forward_pass_per_prompt(
    tiny_model_directory, caplog, architecture
):
    with levsgl.load(tiny_model_directory(architecture), **CPU_OPTIONS) as decider:
        assert isinstance(decider.engine, PlainEngine)
        ReferenceModel(tiny_model_directory(architecture)).assert_matches(
            decider.system_one(STATE, QUESTIONS)
        )
    assert "not forking the cache" in caplog.text


def test_ignored_recurrent_state_is_detected_in_bfloat16(tiny_model_directory, caplog):
    with levsgl.load(tiny_model_directory("jamba"), dtype="bfloat16", **CPU_OPTIONS) as decider:
        assert isinstance(decider.engine, PlainEngine)
    assert "a recurrent state that is ignored" in caplog.text


@pytest.mark.parametrize("architecture", UNREGISTERED_ARCHITECTURES)
def test_bfloat16_fork_passes_the_parity_check(tiny_model_directory, architecture):
    with levsgl.load(
        tiny_model_directory(architecture), dtype="bfloat16", **CPU_OPTIONS
    ) as decider:
        assert isinstance(decider.engine, ForkEngine)


def test_parity_check_detects_a_fork_that_discards_the_recurrent_state(
    tiny_model_directory, monkeypatch, caplog
):
    def extend_and_clear_states(runner, state, tokens, extend=ForkRunner.extend):
        new_state = extend(runner, state, tokens)
        recurrent_states = new_state.cache.layers[0].recurrent_states
        recurrent_states[0] = recurrent_states[0] * 0
        return new_state

    monkeypatch.setattr(ForkRunner, "extend", extend_and_clear_states)
    with levsgl.load(tiny_model_directory("qwen3-next"), **CPU_OPTIONS) as decider:
        assert isinstance(decider.engine, PlainEngine)
    assert "its logits differ from a plain forward pass" in caplog.text
