"""Which engine a model gets on a device that must pass the parity check."""

import pytest

import levsgl
from levsgl.engine.embedded import factory
from levsgl.engine.embedded.engine import TreeEngine
from levsgl.engine.embedded.forward_batch import ForwardBatch
from levsgl.engine.embedded.layers.attention import TorchAttention
from tests.support.data import QUESTIONS, STATE
from tests.support.models import ReferenceModel


@pytest.fixture(autouse=True)
def cpu_with_parity_check(monkeypatch):
    monkeypatch.setattr(factory, "_TESTED_DEVICE_TYPES", set())


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
@pytest.mark.parametrize("is_mask_broken", [False, True])
def test_tree_is_used_only_if_branches_are_isolated(
    tiny_model_directory, monkeypatch, architecture, is_mask_broken
):
    def build_unmasked_batch(batch, last_nodes, original_init=ForwardBatch.__init__):
        original_init(batch, last_nodes)
        batch.keys.query_stops[:] = batch.token_count

    if is_mask_broken:
        monkeypatch.setattr(ForwardBatch, "__init__", build_unmasked_batch)
    with levsgl.load(
        tiny_model_directory(architecture), calibration=False, device="cpu"
    ) as decider:
        assert isinstance(decider.engine, TreeEngine) != is_mask_broken
        ReferenceModel(tiny_model_directory(architecture)).assert_matches(
            decider.system_one(STATE, QUESTIONS)
        )


def test_failing_kernel_is_logged_and_the_tree_is_not_used(
    tiny_model_directory, monkeypatch, caplog
):
    monkeypatch.setattr(TorchAttention, "compute_attention", lambda *_: 1 / 0)
    with levsgl.load(tiny_model_directory(), calibration=False, device="cpu") as decider:
        ReferenceModel(tiny_model_directory()).assert_matches(decider.system_one(STATE, QUESTIONS))
    assert "not using the radix tree on cpu: it failed with division by zero" in caplog.text


def test_cuda_graphs_on_a_cpu_raise_model_error(tiny_model_directory):
    with pytest.raises(levsgl.ModelError, match="needs a CUDA device"):
        levsgl.load(tiny_model_directory(), device="cpu", cuda_graphs=True)
