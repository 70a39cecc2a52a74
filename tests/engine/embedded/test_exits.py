"""Hidden states, exits at any depth, and resuming from an exit, against a plain forward pass."""

import pytest
import torch

import levsgl
from levsgl.engine.base import CacheScope
from tests.support.models import (
    ARCHITECTURES,
    UNFORKABLE_ARCHITECTURES,
    UNREGISTERED_ARCHITECTURES,
    ReferenceModel,
)
from tests.support.stepping import load_with_slot_count, override_engine_config
from tests.support.trees import generate_branches, generate_prompt_batches, generate_tokens

LOW_SCOPE, AUTO_SCOPE = CacheScope("", "low", 2), CacheScope("", "auto", 2)


def request_hidden_states(prompts):
    return [prompt._replace(return_hidden_state=True) for prompt in prompts]


def assert_hidden_states_match(output, prompts, reference):
    for index, prompt in enumerate(prompts):
        inputs = []
        head = reference.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, args, inputs=inputs: inputs.extend(args)):
            reference.compute_logprobs(prompt.prefix + prompt.suffix)
        assert output.hidden_states[index].tolist() == pytest.approx(
            inputs[0][0, -1].tolist(), abs=5e-3
        )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_auto_effort_skips_the_lower_layers_and_matches_a_plain_forward(
    tiny_model_directory, architecture
):
    reference = ReferenceModel(tiny_model_directory(architecture))
    with load_with_slot_count(tiny_model_directory(architecture), 4000) as decider:
        override_engine_config(decider, max_batched_tokens=90, min_cached_state_distance=8)
        engine, calls = decider.engine, []
        engine.runner.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
        for prompts in map(request_hidden_states, generate_prompt_batches(1, 4, 5)):
            engine.score(prompts, LOW_SCOPE).result()
            calls.clear()
            output = engine.score(prompts, AUTO_SCOPE).result()
            assert not calls or not engine.can_resume
            assert_hidden_states_match(output, prompts, reference)
        # These continue resumed nodes, and have not reached the exit.
        prompts = request_hidden_states(generate_branches(prompts[0].suffix, [5, 40]))
        assert_hidden_states_match(engine.score(prompts, AUTO_SCOPE).result(), prompts, reference)
        assert calls


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5-multimodal", "phi"])
def test_captured_outputs_equal_those_of_each_exit(tiny_model_directory, architecture):
    prompts = request_hidden_states(generate_branches(generate_tokens(50), [3, 20, 9]))
    with load_with_slot_count(tiny_model_directory(architecture), 1000) as decider:
        scope = CacheScope(captured_depths=(1, 3))
        decider.engine.score(prompts[:1], scope).result()
        captured_outputs = decider.engine.score(prompts, scope).result().captured_outputs
        for depth in scope.captured_depths:
            expected = decider.engine.score(prompts, CacheScope("", "low", depth)).result()
            for index, logprobs in enumerate(expected.logprobs):
                output = captured_outputs[index][depth]
                assert output.logprobs == pytest.approx(logprobs, abs=1e-3)
                assert output.hidden_state == pytest.approx(expected.hidden_states[index], abs=5e-3)


@pytest.mark.parametrize(
    "architecture", [UNREGISTERED_ARCHITECTURES[0], UNFORKABLE_ARCHITECTURES[0]]
)
@torch.no_grad()
def test_engines_without_the_tree_return_hidden_states_and_refuse_exits(
    tiny_model_directory, architecture
):
    prompts = request_hidden_states(generate_branches(generate_tokens(30), [3, 20]))
    with levsgl.load(tiny_model_directory(architecture), calibration=False) as decider:
        output = decider.engine.score(prompts, CacheScope()).result()
        with pytest.raises(levsgl.UnsupportedError, match="needs an early exit"):
            decider.get_cache_scope("low")
    assert_hidden_states_match(output, prompts, ReferenceModel(tiny_model_directory(architecture)))
