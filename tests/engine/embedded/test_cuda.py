"""On a real CUDA device. `make test-gpu` runs these."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from copy import deepcopy
from functools import partial
from statistics import fmean

import pytest
import torch
import transformers

import levsgl
from levsgl.engine.base import CacheScope
from levsgl.engine.embedded.engine import TreeEngine
from levsgl.engine.embedded.factory import build_engine
from levsgl.training.arguments import TrainingArguments
from levsgl.workflows.train import train
from tests.support.data import (
    COLOUR_QUESTION,
    QUESTIONS,
    STATE,
    assert_close,
    build_nouls,
    generate_prose,
)
from tests.support.models import ARCHITECTURES, ReferenceModel, build_tiny_model
from tests.support.trees import assert_engine_matches, generate_prompt_batches

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]
TEXT_ARCHITECTURES = [kind for kind in ARCHITECTURES if "multimodal" not in kind]
GRAPH_ARCHITECTURES = [
    kind for kind in TEXT_ARCHITECTURES if not re.search("moe|rope|gemma4", kind)
]
FLOAT32_OPTIONS = {"calibration": False, "device": "cuda", "dtype": "float32", "cache_gib": 0.01}


@pytest.mark.parametrize("architecture", TEXT_ARCHITECTURES)
def test_eager_tree_matches_a_plain_forward(tiny_model_directory, architecture):
    reference = ReferenceModel(tiny_model_directory(architecture))
    with levsgl.load(
        tiny_model_directory(architecture), cuda_graphs=False, **FLOAT32_OPTIONS
    ) as decider:
        assert isinstance(decider.engine, TreeEngine)
        for prompts in generate_prompt_batches(0, 6):
            assert_engine_matches(decider.engine, reference, prompts)


@pytest.mark.parametrize("architecture", GRAPH_ARCHITECTURES)
def test_graphs_match_a_plain_forward_and_never_compile_after_load(
    tiny_model_directory, architecture
):
    reference = ReferenceModel(tiny_model_directory(architecture))
    with (
        levsgl.load(
            tiny_model_directory(architecture), cuda_graphs=True, **FLOAT32_OPTIONS
        ) as decider,
        torch.compiler.set_stance("fail_on_recompile"),
        ThreadPoolExecutor(4) as pool,
    ):
        for prompts in generate_prompt_batches(1, 12):
            assert_engine_matches(decider.engine, reference, prompts)
        states = [generate_prose(word_count) for word_count in (3, 64, 700, 2048, 5000)]
        for result in pool.map(lambda state: decider.system_one(state, QUESTIONS), states):
            reference.assert_matches(result)
        reference.assert_matches(decider.system_one(STATE, build_nouls(200)))
        assert len(decider.engine.runner.graph_runner.graphs) == 32


@pytest.mark.parametrize(("architecture", "head_dim"), [("qwen3", 128), ("qwen3.5", 256)])
def test_bfloat16_graphs_match_the_eager_tree_at_real_head_sizes(architecture, head_dim):
    """These sizes and this dtype select the pipelined kernels, which float32 does not."""
    config = build_tiny_model(architecture).config
    config.update({"hidden_size": 256, "head_dim": head_dim, "initializer_range": 0.05})
    config.update({"linear_key_head_dim": 128, "linear_value_head_dim": 128})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4)
    # Nested forks, so that one sequential run resumes from another's temporary state.
    prompts = [prompt for batch in generate_prompt_batches(5, 20) for prompt in batch]
    logprobs = []
    for cuda_graphs in (False, True):
        engine = build_engine(partial(deepcopy, model.eval()), None, 0.5, cuda_graphs)
        with closing(engine):
            logprobs.append(torch.tensor(engine.score(prompts, CacheScope()).result().logprobs))
    assert (logprobs[0].exp() - logprobs[1].exp()).abs().max() < 0.03


def test_graph_failure_raises_model_error(tiny_model_directory, monkeypatch):
    monkeypatch.setattr("levsgl.engine.embedded.cuda_graph_runner._call_layer", lambda *_: 1 / 0)
    with pytest.raises(levsgl.ModelError, match="cannot use cuda_graphs here"):
        levsgl.load(tiny_model_directory(), cuda_graphs=True, **FLOAT32_OPTIONS)


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_training_reduces_the_loss_and_both_exits_match_the_cpu(
    tiny_model_directory, colour_task_path, tmp_path, architecture
):
    adapter_directory, training_arguments = (
        tmp_path / "adapter",
        TrainingArguments(max_steps=30, learning_rate=0.01),
    )
    items = levsgl.read_tasks(colour_task_path)
    losses = train(
        items,
        adapter_directory,
        training_arguments,
        model=tiny_model_directory(architecture),
        device="cuda",
    ).losses
    assert fmean(high_loss for _, high_loss in losses[-5:]) < 0.8 * fmean(
        high_loss for _, high_loss in losses[:5]
    )
    with (
        levsgl.load(
            adapter_directory, device="cuda", dtype="float32", cache_gib=0.01, cuda_graphs=True
        ) as gpu_decider,
        levsgl.load(adapter_directory, device="cpu") as cpu_decider,
    ):
        for effort in ("low", "high"):
            request = ("today red", {"colour": COLOUR_QUESTION})
            assert_close(
                *(
                    decider.system_one(*request, effort=effort)
                    for decider in (gpu_decider, cpu_decider)
                )
            )
