import json
import shutil
from contextlib import closing
from itertools import cycle
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import levsgl
from levsgl.models.checkpoint import open_checkpoint
from levsgl.models.identity import ModelIdentity, find_mismatch
from levsgl.workflows.endpoint_client import EndpointClient
from levsgl_server.app import create_app
from tests.support.data import REPOSITORY_ROOT
from tests.support.servers import serve_app

FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests/release/fixtures"
SGLANG_NUMERICS = "SGLang (dtype={}, quantization={}, kv_cache_dtype=auto)"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "fixtures"))


@pytest.fixture
def items():
    return levsgl.read_tasks("rows.csv", questions="questions.json", column="text")


def build_identity(name):
    checkpoint = open_checkpoint(str(name))
    prompt_builder = checkpoint.create_prompt_builder(checkpoint.settings.format)
    return checkpoint.build_identity(prompt_builder)


def replace_text(path, old_text, new_text):
    text = Path(path).read_text()
    assert old_text in text
    Path(path).write_text(text.replace(old_text, new_text))


def update_json(path, **field_overrides):
    Path(path).write_text(
        json.dumps(json.loads(Path(path).read_text()) | field_overrides, sort_keys=True)
    )


def save_random_weights(directory, seed):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.from_pretrained(directory)
    transformers.LlamaForCausalLM(config).save_pretrained(directory)


@pytest.mark.parametrize(
    ("path", "old_text", "new_text", "expected_field"),
    [
        ("model/config.json", '"rope_theta": 10000.0', '"rope_theta": 500.0', "the model config"),
        ("model/chat_template.jinja", "<|end|>\n", "<|end|>", "the chat template"),
        ("model/chat_template.jinja", "m.content", "m.content | trim", "the chat template"),
        ("model/tokenizer.json", '"~":', '"\\u20ac":', "the tokenizer"),
        (
            "model/tokenizer.json",
            '"normalizer": null',
            '"normalizer": {"type": "Lowercase"}',
            "the tokenizer",
        ),
        ("adapter/adapter_config.json", '"lora_alpha": 4', '"lora_alpha": 8', "the adapter config"),
        ("adapter/levsgl.json", '"max_options": 255', '"max_options": 9', "the prompt format"),
    ],
)
def test_edited_file_is_reported_as_mismatch(path, old_text, new_text, expected_field):
    stored_identity = build_identity("adapter")
    replace_text(path, old_text, new_text)
    assert find_mismatch(stored_identity, build_identity("adapter")).startswith(expected_field)


def test_identity_is_unchanged_by_move_and_by_library_metadata():
    stored_identity = build_identity("adapter")
    shutil.move("model", "moved-model")
    shutil.move("adapter", "moved-adapter")
    update_json("moved-model/config.json", transformers_version="9.0.0", use_cache=False)
    adapter_config = json.loads(Path("moved-adapter/adapter_config.json").read_text())
    update_json(
        "moved-adapter/adapter_config.json",
        base_model_name_or_path="moved-model",
        target_modules=adapter_config["target_modules"][::-1],
        peft_version="9.0.0",
        future_option=None,
    )
    replace_text("moved-model/chat_template.jinja", "{% endfor %}", "{# comment #}{% endfor %}")
    assert build_identity("moved-adapter") == stored_identity.model_copy(
        update={"model": "moved-adapter"}
    )
    assert find_mismatch(stored_identity, build_identity("moved-adapter")) is None


def test_hashes_equal_their_recorded_values():
    """A change here, from levsgl or from a library upgrade, would invalidate users' files."""
    assert build_identity("adapter").model_dump(exclude={"revision", "base_revision"}) == {
        "model": "adapter",
        "format": "default@124ae32c6599",
        "config_hash": "ee2dfc69e5404fb8",
        "adapter_config_hash": "731851d8af82e77a",
        "chat_template_hash": "d9b38f9f22fddc44",
        "tokenizer_hash": "2ee96c72d1cf9d00",
    }


def test_pickled_weights_under_one_basename_are_distinguished():
    for seed in (1, 2):
        directory = shutil.copytree("model", Path(str(seed), "model"))
        save_random_weights(directory, seed)
        torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
        (directory / "model.safetensors").unlink()
    assert find_mismatch(build_identity("1/model"), build_identity("2/model")).startswith("model@")


@pytest.mark.parametrize(
    ("numerics", "is_same_precision"),
    [
        ("cuda, bfloat16", True),
        ("cpu, float32", False),
        (SGLANG_NUMERICS.format("bfloat16", "none"), True),
        (SGLANG_NUMERICS.format("auto", "none"), True),
        (SGLANG_NUMERICS.format("float16", "none"), False),
        (SGLANG_NUMERICS.format("bfloat16", "fp8"), False),
    ],
)
def test_each_numerics_check_compares_its_own_fields(numerics, is_same_precision):
    stored_identity = ModelIdentity(model="m", numerics="cpu, bfloat16")
    identity = ModelIdentity(model="m", numerics=numerics)
    assert find_mismatch(stored_identity, identity) == f"the engine cpu, bfloat16, not {numerics}"
    assert (find_mismatch(stored_identity, identity, "precision") is None) == is_same_precision
    assert find_mismatch(stored_identity, identity, "none") is None


def test_dtype_change_rejects_guarantees_and_accepts_temperatures(items):
    with levsgl.load("model", calibration=False, device="cpu", dtype="float32") as decider:
        profile = levsgl.calibrate(decider, items[:15]).profile  # Too few labels for a head.
        head_profile = levsgl.calibrate(decider, items).profile
        certified_profile = levsgl.calibrate(decider, items, certify=0.5).profile
    with levsgl.load("model", calibration=profile, device="cpu", dtype="bfloat16") as decider:
        assert decider.profile == profile
        for bound_profile in (certified_profile, head_profile):
            with pytest.raises(levsgl.CalibrationError, match="precision float32, not bfloat16"):
                decider.with_profile(bound_profile)


def test_verified_run_is_not_resumed_on_unverified_weights():
    identity = build_identity("model")
    unverified_identity = identity.model_copy(
        update={"is_verified": False, "probe_probabilities": (0.5,)}
    )
    assert find_mismatch(identity, unverified_identity).endswith("(unverified)")


def test_saved_run_rejects_endpoint_whose_weights_changed(items):
    save_random_weights(shutil.copytree("model", "other/model"), seed=1)
    with (
        levsgl.load("model", calibration=False, device="cpu") as first_decider,
        levsgl.load("other/model", calibration=False, device="cpu") as second_decider,
    ):
        first_app, second_app = create_app(first_decider), create_app(second_decider)
        apps = cycle([first_app])

        async def dispatch_request(scope, receive, send):
            if scope["type"] == "http":
                await next(apps)(scope, receive, send)

        with serve_app(dispatch_request) as url, closing(EndpointClient(url)) as client:
            expected = levsgl.evaluate(client, items[:2], save="endpoint.jsonl").macro
            assert levsgl.evaluate(client, items[:2], save="endpoint.jsonl").macro == expected
            apps = cycle([second_app])
            with pytest.raises(levsgl.DataError, match="answer the probe prompts differently"):
                levsgl.evaluate(client, items[:2], save="endpoint.jsonl")
            # An endpoint whose answers vary between requests is compared by URL and name only.
            apps = cycle([first_app, second_app])
            assert levsgl.evaluate(client, items[:2], save="endpoint.jsonl").macro == expected
