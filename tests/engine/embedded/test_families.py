"""Each registered model family on the radix tree, against its own forward pass."""

import gc

import pytest
import torch
import transformers

import levsgl
from levsgl.engine.base import CacheScope
from levsgl.engine.embedded import factory
from levsgl.engine.embedded.engine import TreeEngine
from levsgl.engine.embedded.layers.attention import ATTENTION_IMPLEMENTATION
from levsgl.prompt.chat_template import load_chat_template
from tests.support.data import NOUL, QUESTIONS, SMALL_MODEL, STATE, assert_close, generate_prose
from tests.support.models import ARCHITECTURES, LONGROPE_THRESHOLD, ReferenceModel, get_auto_class
from tests.support.stepping import load_with_slot_count, override_engine_config
from tests.support.trees import (
    LABEL_TOKEN_IDS,
    assert_engine_matches,
    generate_branches,
    generate_tokens,
)

CPU_OPTIONS = {"calibration": False, "device": "cpu"}


def assert_cold_cached_and_evicted_states_match(decider, reference, evicting_word_count):
    state = f"{STATE} {generate_prose(70)}"
    cold_result, cached_result = (decider.system_one(state, QUESTIONS) for _ in range(2))
    extended_result = decider.system_one(f"{state} And one more thing.", QUESTIONS)
    for seed in range(3):
        decider.system_one(generate_prose(evicting_word_count, seed + 1), NOUL)
    evicted_result = decider.system_one(state, QUESTIONS)
    for result in (cold_result, cached_result, extended_result, evicted_result):
        reference.assert_matches(result)
    cold_token_count = cold_result.usage.x_computed_tokens
    assert cold_token_count <= cold_result.usage.input_tokens
    assert cached_result.usage.x_computed_tokens == 0
    assert extended_result.usage.x_computed_tokens < cold_token_count - 90
    assert evicted_result.usage.x_computed_tokens > cold_token_count - 30


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_tiny_model_matches_a_plain_forward(tiny_model_directory, architecture):
    reference = ReferenceModel(tiny_model_directory(architecture), get_auto_class(architecture))
    with load_with_slot_count(tiny_model_directory(architecture), 500) as decider:
        override_engine_config(decider, max_batched_tokens=50)
        assert_cold_cached_and_evicted_states_match(decider, reference, 300)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_bfloat16_model_passes_the_parity_check_with_a_float32_residual(
    tiny_model_directory, monkeypatch, architecture
):
    monkeypatch.setattr(factory, "_TESTED_DEVICE_TYPES", set())
    with levsgl.load(
        tiny_model_directory(architecture), dtype="bfloat16", **CPU_OPTIONS
    ) as decider:
        assert isinstance(decider.engine, TreeEngine)
        layers, dtypes = decider.engine.runner.model.layers, []
        for layer in layers:
            layer.register_forward_hook(lambda _, args, x: dtypes.append((args[0].dtype, x.dtype)))
        decider.system_one("short", NOUL)
    assert len(dtypes) >= len(layers)
    assert set(dtypes) == {(torch.float32, torch.float32)}


@pytest.mark.parametrize("argument_name", ["softcap", "s_aux"])
def test_tree_attention_rejects_an_argument_that_it_does_not_implement(argument_name):
    attention = transformers.AttentionInterface()[ATTENTION_IMPLEMENTATION]
    with pytest.raises(levsgl.EngineError, match=argument_name):
        attention(*[None] * 5, tree=None, scaling=1.0, **{argument_name: 30.0})


@pytest.mark.parametrize("max_batched_tokens", [30, 768])
@pytest.mark.parametrize("is_pinned", [False, True])
def test_longrope_prompts_on_both_sides_of_the_threshold_match_a_plain_forward(
    tiny_model_directory, max_batched_tokens, is_pinned
):
    model_directory = tiny_model_directory("phi3-longrope")
    reference, prefix = ReferenceModel(model_directory), generate_tokens(LONGROPE_THRESHOLD - 10)
    suffix_lengths = [11, 3, 40, 10, 12, 9]
    prompts = generate_branches(prefix, suffix_lengths)
    with levsgl.load(model_directory, **CPU_OPTIONS) as decider:
        override_engine_config(decider, max_batched_tokens=max_batched_tokens)
        if is_pinned:
            decider.engine.pin(prefix, CacheScope()).result()
        outputs = [assert_engine_matches(decider.engine, reference, prompts) for _ in range(2)]
    # The prefix is computed once with each set of factors.
    expected = (1 if is_pinned else 2) * len(prefix) + sum(suffix_lengths)
    assert [sum(output.computed_token_counts) for output in outputs] == [expected, 0]


def test_smollm2_matches_a_plain_forward(small_reference_model):
    with levsgl.load(SMALL_MODEL, calibration=False, dtype="float32", cache_gib=0.02) as decider:
        assert_cold_cached_and_evicted_states_match(decider, small_reference_model, 200)


def test_smollm2_in_bfloat16_is_within_rounding_of_float32(small_decider):
    with levsgl.load(SMALL_MODEL, calibration=False, dtype="bfloat16") as decider:
        assert_close(
            small_decider.system_one(STATE, QUESTIONS), decider.system_one(STATE, QUESTIONS), 0.03
        )


@pytest.mark.slow
def test_smollm3_matches_a_plain_forward():
    name = "HuggingFaceTB/SmolLM3-3B"
    text = "My card was charged twice for one order, and nobody answers my emails. Is it urgent?"
    prefix = tuple(load_chat_template(name).tokenizer.encode(text))
    prompts = generate_branches(prefix, [1, 4, 7])
    reference = ReferenceModel(name)
    expected = [
        reference.compute_logprobs(prefix + prompt.suffix)[-1, LABEL_TOKEN_IDS]
        .log_softmax(-1)
        .tolist()
        for prompt in prompts
    ]
    # One copy of the weights takes 12 GB.
    del reference
    gc.collect()
    with levsgl.load(name, dtype="float32", cache_gib=0.05, **CPU_OPTIONS) as decider:
        assert isinstance(decider.engine, TreeEngine)
        cold_output = decider.engine.score(prompts[:2], CacheScope()).result()
        cached_output = decider.engine.score(prompts[2:], CacheScope()).result()
    logprobs = cold_output.logprobs + cached_output.logprobs
    torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)
    assert sum(cold_output.computed_token_counts) == len(prefix) + 1 + 4
    assert cached_output.computed_token_counts == [7]
