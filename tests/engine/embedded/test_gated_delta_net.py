import pytest
import torch

import levsgl
from levsgl.engine.base import CacheScope
from levsgl.engine.embedded import model_runner
from levsgl.engine.embedded.chunk_scan_metadata import NO_INDEX, build_chunk_scan_metadata
from levsgl.engine.embedded.config import EngineConfig
from levsgl.engine.embedded.forward_batch import ForwardBatch
from levsgl.engine.embedded.layers.gated_delta_net import TorchScan
from levsgl.engine.embedded.radix_cache import RadixCache
from levsgl.engine.embedded.recurrent_state_cache import RecurrentStateCache
from tests.support.data import QUESTIONS, build_nouls, generate_prose, generate_prose_nouls
from tests.support.models import ReferenceModel
from tests.support.stepping import override_engine_config
from tests.support.trees import assert_engine_matches, generate_prompt_batches


@pytest.fixture
def small_cache_decider(tiny_model_directory):
    options = {"calibration": False, "device": "cpu", "cache_gib": 0.001}
    with levsgl.load(tiny_model_directory("qwen3.5"), **options) as decider:
        # So that states are cached, resumed and evicted at nearly every step.
        override_engine_config(decider, max_batched_tokens=150, min_cached_state_distance=12)
        yield decider


@pytest.fixture
def decider(tiny_model_directory):
    with levsgl.load(tiny_model_directory("qwen3.5"), calibration=False, device="cpu") as decider:
        override_engine_config(decider, max_batched_tokens=200)
        yield decider


@pytest.fixture(scope="module")
def reference(tiny_model_directory):
    return ReferenceModel(tiny_model_directory("qwen3.5"))


@pytest.fixture
def replayed_token_counts(monkeypatch):
    """For each step, the cached tokens that it scanned again."""
    recorded_counts = []

    def build_metadata_and_record_count(batch, *arguments):
        metadata = build_chunk_scan_metadata(batch, *arguments)
        recorded_counts.append((metadata.chunks[..., 0] > 0).sum() - batch.token_count)
        return metadata

    monkeypatch.setattr(model_runner, "build_chunk_scan_metadata", build_metadata_and_record_count)
    return recorded_counts


@pytest.mark.parametrize("chunk_size", [5, 32, 128])
def test_any_tree_matches_a_plain_forward(small_cache_decider, reference, chunk_size):
    override_engine_config(small_cache_decider, recurrent_chunk_size=chunk_size)
    engine, token_count = small_cache_decider.engine, 0
    for prompts in generate_prompt_batches(chunk_size, 14):
        assert_engine_matches(engine, reference, prompts)
        token_count += sum(prompt.length for prompt in prompts)
    assert token_count > 2 * engine.cache.slot_count


def test_prefill_failure_preserves_cached_recurrent_states(
    small_cache_decider, reference, monkeypatch
):
    engine = small_cache_decider.engine

    def fail_in_second_layer(scan, layer, token_count, scan_chunks=TorchScan.scan_chunks):
        if layer is engine.runner.model.delta_nets[1]:
            raise MemoryError
        return scan_chunks(scan, layer, token_count)

    batches = zip(generate_prompt_batches(0, 8), generate_prompt_batches(1, 8), strict=True)
    for prompts, failing_prompts in batches:
        assert_engine_matches(engine, reference, prompts)
        with monkeypatch.context() as patch, pytest.raises(levsgl.EngineError):
            patch.setattr(TorchScan, "scan_chunks", fail_in_second_layer)
            engine.score(failing_prompts, CacheScope()).result()
        extended_prompts = [prompt._replace(suffix=(*prompt.suffix, 5)) for prompt in prompts]
        assert_engine_matches(engine, reference, extended_prompts)


def test_heads_with_extreme_decay_match_reference(small_cache_decider, tiny_model_directory):
    engine, reference = small_cache_decider.engine, ReferenceModel(tiny_model_directory("qwen3.5"))
    decay_rates = torch.tensor([16.0, 100.0])
    for layer in engine.runner.model.delta_nets:
        layer.decay_scale[:2] = -decay_rates
    for layer in reference.model.model.layers[::2]:
        layer.linear_attn.A_log.data[:2] = decay_rates.log()
    for prompts in generate_prompt_batches(2, 5):
        assert_engine_matches(engine, reference, prompts)


def build_fork_metadata(prefix_length, branch_count, branch_length, chunk_size):
    cache = RadixCache(9000)
    prompts = [(1,) * prefix_length + (2 + i,) * branch_length for i in range(branch_count)]
    batch = ForwardBatch(
        [cache.insert(cache.get_root(0), prompt, len(prompt))[0] for prompt in prompts]
    )
    config = EngineConfig(
        max_model_length=9000,
        slot_count=9000,
        layer_count=1,
        max_batched_tokens=9000,
        recurrent_chunk_size=chunk_size,
    )
    return build_chunk_scan_metadata(batch, RecurrentStateCache(config), config, 4)


def test_short_branches_share_chunks():
    metadata = build_fork_metadata(256, 60, 10, chunk_size=128)
    assert metadata.runs[:, 1].tolist() == [2, 1, 1, 1, 1, 1]
    assert (metadata.sequential_run_count, metadata.temporary_state_count) == (1, 0)
    assert [node.end_position for node in metadata.new_states] == [256]


def test_long_branches_are_independent_runs_without_a_final_state():
    metadata = build_fork_metadata(40, 50, 150, chunk_size=32)
    assert (metadata.sequential_run_count, metadata.temporary_state_count) == (1, 1)
    assert metadata.runs[1:, 3].tolist() == [NO_INDEX] * 50


def test_long_state_is_not_replayed_at_every_step(decider, reference, replayed_token_counts):
    results = [
        decider.system_one(generate_prose(2000), questions)
        for questions in (build_nouls(100), QUESTIONS)
    ]
    assert len(decider.engine.runner.state_cache.state_indices) <= 8
    computed_count = sum(result.usage.x_computed_tokens for result in results)
    assert sum(replayed_token_counts) < 0.25 * computed_count
    reference.assert_matches(results[1])


@pytest.mark.parametrize(("question_count", "word_count"), [(3, 20), (5, 140)])
def test_six_alternating_states_are_not_replayed(
    decider, replayed_token_counts, question_count, word_count
):
    for iteration in range(3):
        for seed in range(6):
            decider.system_one(
                generate_prose(700, seed),
                generate_prose_nouls(question_count, word_count, iteration),
            )
    assert max(replayed_token_counts) < 200


def test_pinned_state_remains_cached_under_cache_pressure(decider, replayed_token_counts):
    with decider.pin(generate_prose(900)) as pinned_state:
        for seed in range(1, 12):
            decider.system_one(generate_prose(200, seed), QUESTIONS)
        replayed_token_counts.clear()
        pinned_state.system_one(QUESTIONS)
    assert max(replayed_token_counts) < 20
