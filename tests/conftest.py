import logging
import os
from functools import cache

import pytest
import torch

# Triton reads this when it is first imported, which transformers can cause.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import levsgl
from levsgl.defaults import CPU_MODEL
from levsgl.prompt.chat_template import load_chat_template
from tests.support.data import SMALL_MODEL, generate_colour_rows, write_json_lines
from tests.support.models import ReferenceModel, save_tiny_model


@pytest.fixture(autouse=True)
def temporary_caches(monkeypatch, tmp_path):
    for name in ("CACHE_DIRECTORY", "LEGACY_CACHE_DIRECTORY"):
        monkeypatch.setattr(f"levsgl.evaluation.runs.{name}", tmp_path / "runs")
    monkeypatch.setattr("levsgl.engine.embedded.int8_cache.CACHE_DIRECTORY", tmp_path / "int8")


@pytest.fixture(autouse=True)
def enabled_logger(monkeypatch):
    """`levsgl calibrate` disables it, which would outlast a test that runs that command."""
    monkeypatch.setattr(logging.getLogger("levsgl"), "disabled", False)


@pytest.fixture(scope="session")
def chat_template():
    return load_chat_template(SMALL_MODEL)


@pytest.fixture(scope="session", params=[SMALL_MODEL, CPU_MODEL])
def any_chat_template(request):
    """Two tokenizers. Unlike the first, the second merges punctuation with newlines."""
    return load_chat_template(request.param)


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    return cache(
        lambda architecture="llama": save_tiny_model(
            architecture, tmp_path_factory.mktemp("tiny") / architecture
        )
    )


@pytest.fixture
def tiny_decider(tiny_model_directory):
    with levsgl.load(tiny_model_directory(), calibration=False, device="cpu") as decider:
        yield decider


@pytest.fixture(scope="session")
def small_decider():
    with levsgl.load(SMALL_MODEL, calibration=False, dtype="float32") as decider:
        yield decider


@pytest.fixture(scope="session")
def small_reference_model():
    return ReferenceModel(SMALL_MODEL)


@pytest.fixture(scope="session")
def colour_task_path(tmp_path_factory):
    return write_json_lines(
        tmp_path_factory.mktemp("tasks") / "colours.jsonl", generate_colour_rows(200)
    )


@pytest.fixture(scope="session")
def trained_adapter(tiny_model_directory, colour_task_path, tmp_path_factory):
    """A tiny dual-exit adapter: its directory, its training arguments and the training result."""
    from levsgl.training.arguments import TrainingArguments
    from levsgl.workflows.train import train

    adapter_directory = tmp_path_factory.mktemp("trained") / "adapter"
    arguments = TrainingArguments(max_steps=60, learning_rate=0.01)
    return (
        adapter_directory,
        arguments,
        train(
            levsgl.read_tasks(colour_task_path),
            adapter_directory,
            arguments,
            model=tiny_model_directory(),
            device="cpu",
        ),
    )


@pytest.fixture(scope="session")
def exported_directories(trained_adapter):
    from levsgl.training.export import export

    return export(trained_adapter[0], trained_adapter[0].with_name("export"))
