"""The CUDA graph path on a CPU: Triton's interpreter runs the kernels, and nothing is captured."""

import gc
import weakref

import pytest
import torch
from torch._dynamo.utils import counters

import levsgl
from levsgl.engine.base import ScoringPrompt
from levsgl.engine.embedded.model_runner import ModelRunner
from tests.support.models import ReferenceModel
from tests.support.stepping import override_engine_config
from tests.support.trees import LABEL_TOKEN_IDS, assert_engine_matches, generate_prompt_batches

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_cuda.py covers a real GPU")

from levsgl.engine.embedded.cuda_graph_runner import (  # noqa: E402
    CudaGraphRunner,
    get_graph_token_counts,
)


@pytest.fixture
def load_with_graphs(tiny_model_directory, monkeypatch):
    monkeypatch.setattr("levsgl.engine.embedded.layers.linear._is_onednn_faster", lambda _: False)

    def load(architecture, capture=lambda run: run, compile_layers=False, **config_overrides):
        decider = levsgl.load(
            tiny_model_directory(architecture), calibration=False, device="cpu", cache_gib=0.002
        )
        defaults = {
            "max_batched_tokens": 192,
            "recurrent_chunk_size": 64,
            "min_cached_state_distance": 40,
        }
        override_engine_config(decider, **defaults | config_overrides)
        runner = decider.engine.runner
        # Whatever a kernel reads before it is written then spoils the result.
        for module in (submodule for layer in runner.model.layers for submodule in layer.modules()):
            for name, rows in (
                ("kv", slice(None)),
                ("input", slice(-1)),
                ("state", slice(1, None)),
            ):
                if hasattr(module, f"{name}_pool"):
                    getattr(module, f"{name}_pool")[rows] = torch.nan
        runner.graph_runner = CudaGraphRunner(
            runner.model, runner.config, capture, compile_layers=compile_layers
        )
        return decider

    return load


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3.5", "gemma3", "lfm2"])
def test_kernels_on_padded_batches_match_a_plain_forward(
    load_with_graphs, tiny_model_directory, monkeypatch, architecture
):
    monkeypatch.delattr(ModelRunner, "_run_eagerly")
    with load_with_graphs(architecture) as decider:
        for prompts in generate_prompt_batches(3, 4, max_batch_size=6):
            assert_engine_matches(
                decider.engine, ReferenceModel(tiny_model_directory(architecture)), prompts
            )


def test_scan_kernel_is_stable_on_a_repeated_token(load_with_graphs, tiny_model_directory):
    with load_with_graphs("qwen3.5") as decider:
        prompts = [ScoringPrompt((), (300,) * 130, LABEL_TOKEN_IDS)]
        assert_engine_matches(
            decider.engine, ReferenceModel(tiny_model_directory("qwen3.5")), prompts
        )


@pytest.mark.parametrize(
    "config_overrides", [{"max_graph_chunk_count": 2}, {"max_graph_temporary_states": 0}]
)
def test_steps_exceeding_a_limit_run_eagerly_between_graph_replays(
    load_with_graphs, tiny_model_directory, monkeypatch, config_overrides
):
    def record_decision(runner, scan, layer_count, can_replay=CudaGraphRunner.can_replay):
        decisions.append(can_replay(runner, scan, layer_count))
        return decisions[-1]

    decisions = []
    monkeypatch.setattr(CudaGraphRunner, "can_replay", record_decision)
    with load_with_graphs("qwen3.5", **config_overrides) as decider:
        for prompts in generate_prompt_batches(3, 4, max_batch_size=6):
            assert_engine_matches(
                decider.engine, ReferenceModel(tiny_model_directory("qwen3.5")), prompts
            )
    assert set(decisions) == {False, True}


def test_32_graphs_cover_every_batch_with_bounded_padding():
    token_counts = get_graph_token_counts(4096)
    assert len(token_counts) == 32
    for token_count in range(1, 4097):
        assert min(
            graph_token_count
            for graph_token_count in token_counts
            if graph_token_count >= token_count
        ) - token_count < max(64, token_count / 8)


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "layer_type_count"), [("qwen3", 2), ("qwen3.5", 3)])
def test_each_layer_type_compiles_once_and_only_at_load(
    load_with_graphs, tiny_model_directory, architecture, layer_type_count
):
    """The last layer, which has no MLP in a prefill, is a kind of its own."""

    def run_once(run):
        run()
        return run

    torch.compiler.reset()
    counters.clear()
    with load_with_graphs(architecture, run_once, compile_layers=True) as decider:
        assert counters["stats"]["unique_graphs"] == layer_type_count
        for prompts in generate_prompt_batches(4, 4):
            assert_engine_matches(
                decider.engine, ReferenceModel(tiny_model_directory(architecture)), prompts
            )
    assert counters["stats"]["unique_graphs"] == layer_type_count


def test_close_frees_the_weights_without_the_garbage_collector(load_with_graphs):
    with load_with_graphs("llama", compile_layers=True) as decider:
        layer = weakref.ref(decider.engine.runner.model.layers[0])
        gc.disable()
    gc.enable()
    assert layer() is None
