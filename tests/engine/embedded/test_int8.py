"""`dtype="int8"`: every family, the cache of weights, and when it is the default."""

import csv
import json
import os
import shutil

import pytest
import sglang as sgl
import torch

import levsgl
from levsgl.cli.main import main
from levsgl.engine.base import CacheScope
from levsgl.engine.embedded import int8_cache, int8_factory
from levsgl.engine.embedded.layers.int8_linear import Int8Linear
from levsgl.models import device
from tests.support.data import (
    COLOUR_QUESTION,
    QUESTIONS,
    SMALL_MODEL,
    STATE,
    assert_close,
    generate_prose,
)
from tests.support.models import (
    ARCHITECTURES,
    REQUIRES_INVARIANT_KERNELS,
    ReferenceModel,
    get_auto_class,
)
from tests.support.trees import LABEL_TOKEN_IDS, generate_prompt_batches

pytestmark = pytest.mark.skipif(not device.has_onednn_operators(), reason="needs oneDNN on x86")


def load_int8(model):
    return levsgl.load(model, dtype="int8", device="cpu", calibration=False, cache_gib=0.05)


def get_default_numerics(model, calibration=None):
    with levsgl.load(model, device="cpu", calibration=calibration) as decider:
        return decider.identity.numerics


@pytest.fixture
def int8_by_default(monkeypatch):
    """Make int8 the default for tiny models too."""
    monkeypatch.setattr(int8_factory, "MIN_CPU_LOW_PRECISION_HIDDEN_SIZE", 0)
    monkeypatch.setattr(int8_factory, "_MAX_MEAN_DRIFT", 0.1)
    monkeypatch.setattr(int8_factory, "_MAX_BATCH_VARIATION", 0.3)


@pytest.fixture
def quantized_layers(monkeypatch):
    layers, quantize = [], Int8Linear.quantize
    monkeypatch.setattr(Int8Linear, "quantize", lambda x, y: layers.append(x) or quantize(x, y))
    return layers


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_int8_model_is_close_to_a_plain_forward(tiny_model_directory, architecture):
    reference = ReferenceModel(tiny_model_directory(architecture), get_auto_class(architecture))
    errors = []
    with load_int8(tiny_model_directory(architecture)) as decider:
        for prompts in generate_prompt_batches(0, 3):
            rows = decider.engine.score(prompts, CacheScope()).result().logprobs
            for prompt, row in zip(prompts, rows, strict=True):
                expected = reference.compute_logprobs(prompt.suffix)[-1, LABEL_TOKEN_IDS]
                errors.append((torch.tensor(row) - expected).std() / expected.std())
        for layer in decider.engine.runner.model.layers:
            assert sum(weight.numel() for weight in layer.parameters()) < 1000
    assert 1e-3 < torch.tensor(errors).median() < 0.15


@REQUIRES_INVARIANT_KERNELS
def test_smollm2_answers_are_the_same_alone_among_others_and_cached(small_decider):
    state = f"{STATE} {generate_prose(70)}"
    with load_int8(SMALL_MODEL) as decider:
        together = decider.system_one(state, QUESTIONS)
        assert_close(small_decider.system_one(state, QUESTIONS), together, 0.1)
        cold_decider = decider.partitioned("another cache")
        for name, question in QUESTIONS.items():
            assert_close(cold_decider.system_one(state, {name: question}), together, 1e-4)


def test_plain_select_normalizes_over_a_bfloat16_vocabulary(tiny_model_directory, tmp_path):
    @sgl.function
    def select_word(s):
        s += "The sky is" + sgl.select("word", [" blue", " very dark"])

    shutil.copytree(tiny_model_directory(), tmp_path / "model")
    ReferenceModel(tiny_model_directory()).model.bfloat16().save_pretrained(tmp_path / "model")
    with load_int8(tmp_path / "model") as decider, levsgl.load(tmp_path / "model") as float_decider:
        actual, expected = (x.run(select_word).trace.branches[0] for x in (decider, float_decider))
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=0.1)


def test_later_loads_reuse_weights_and_replace_corrupt_or_stale_ones(
    tiny_model_directory, tmp_path, quantized_layers
):
    model_directory = shutil.copytree(tiny_model_directory(), tmp_path / "model")

    def count_quantized_layers():
        quantized_layers.clear()
        with load_int8(model_directory) as decider:
            results.append(decider.system_one(STATE, QUESTIONS))
        return len(quantized_layers)

    results = []
    assert [count_quantized_layers(), count_quantized_layers()] == [16, 0]
    assert results[0].probabilities == results[1].probabilities
    next(int8_cache.CACHE_DIRECTORY.glob("*/*.safetensors")).write_bytes(b"truncated")
    assert [count_quantized_layers(), count_quantized_layers()] == [1, 0]
    assert_close(results[0], results[-1], 0.1)
    for modification_time in range(3):
        os.utime(model_directory / "model.safetensors", (0, modification_time))
        assert count_quantized_layers() == 16
    assert len(list(int8_cache.CACHE_DIRECTORY.glob("*/"))) == 3


def test_unwritable_cache_does_not_prevent_loading(tiny_model_directory):
    int8_cache.CACHE_DIRECTORY.write_text("a file, not a directory")
    with load_int8(tiny_model_directory()) as decider:
        assert decider.system_one(STATE, QUESTIONS).answers.keys() == QUESTIONS.keys()


def test_small_model_defaults_to_floating_point(tiny_model_directory):
    assert get_default_numerics(tiny_model_directory()) == "cpu, float32"


@pytest.mark.usefixtures("int8_by_default")
@pytest.mark.parametrize("limit_name", ["_MAX_MEAN_DRIFT", "_MAX_BATCH_VARIATION"])
def test_failed_check_is_remembered_and_selects_floating_point(
    tiny_model_directory, monkeypatch, quantized_layers, caplog, limit_name
):
    monkeypatch.setattr(int8_factory, limit_name, -1)
    for _ in range(2):
        assert get_default_numerics(tiny_model_directory()) == "cpu, float32"
    assert len(quantized_layers) == 16
    assert caplog.text.count("not using int8") == 1
    assert not list(int8_cache.CACHE_DIRECTORY.glob("*/"))
    with load_int8(tiny_model_directory()) as decider:
        assert decider.identity.numerics == "cpu, int8, recipe 1"
    assert "int8 is inaccurate" in caplog.text


@pytest.mark.usefixtures("int8_by_default")
def test_certified_profile_keeps_its_precision(tiny_model_directory, colour_task_path):
    model_directory, items = tiny_model_directory(), levsgl.read_tasks(colour_task_path)
    with levsgl.load(model_directory, dtype="float32", calibration=False) as decider:
        # Too few labels for a head, which would depend on the precision too.
        plain = levsgl.calibrate(decider, items[:15]).profile
        certified = levsgl.calibrate(decider, items, certify=0.5).profile
    released_identity = certified.identity.model_dump(include={"model", "revision", "format"})
    released = certified.model_copy(update={"identity": type(plain.identity)(**released_identity)})
    assert get_default_numerics(model_directory, plain) == "cpu, int8, recipe 1"
    for profile in (certified, released):
        assert get_default_numerics(model_directory, profile) == "cpu, float32"
        with pytest.raises(levsgl.CalibrationError, match=r"precision float.*, not int8"):
            levsgl.load(model_directory, dtype="int8", calibration=profile)


@pytest.mark.usefixtures("int8_by_default")
def test_commands_resume_in_the_stored_precision(tiny_model_directory, colour_task_path, tmp_path):
    (tmp_path / "questions.json").write_text(json.dumps({"colour": COLOUR_QUESTION}))
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file).writerows([["text"], ["red"], ["blue"]])
    table_arguments = [f"{tmp_path}/rows.csv", f"--questions={tmp_path}/questions.json"]
    for arguments in (
        ["batch", *table_arguments, f"--out={tmp_path}/out.csv"],
        ["eval", str(colour_task_path), "--sample=3", f"--save={tmp_path}/run.jsonl"],
        ["calibrate", str(colour_task_path), "--certify", f"--out={tmp_path}/profile.json"],
    ):
        arguments.append(f"--model={tiny_model_directory()}")
        assert main([*arguments, "--dtype=float32"]) == 0
        assert main(arguments) == 0
        assert main([*arguments, "--dtype=int8"]) != 0


@pytest.mark.usefixtures("int8_by_default")
def test_int8_without_onednn_or_the_tree_is_an_error_and_not_the_default(
    tiny_model_directory, monkeypatch
):
    with pytest.raises(levsgl.ModelError, match=r"int8.*radix tree.*gpt2"):
        load_int8(tiny_model_directory("gpt2"))
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    with pytest.raises(levsgl.ModelError, match=r"int8.*x86"):
        load_int8(tiny_model_directory())
    with levsgl.load(tiny_model_directory(), device="cpu", calibration=False) as decider:
        ReferenceModel(tiny_model_directory()).assert_matches(decider.system_one(STATE, QUESTIONS))


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [({"bf16": True}, torch.bfloat16), ({"bf16": False, "neon": True}, torch.float32)],
)
def test_arm_cpu_uses_bfloat16_where_it_is_native(monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert device.select_float_dtype(None, torch.device("cpu"), 2048) == expected
