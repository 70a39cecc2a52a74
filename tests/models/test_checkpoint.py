import base64
import json
import shutil
from datetime import datetime
from pathlib import Path

import pytest
import transformers
from starlette.responses import JSONResponse

import levsgl
from levsgl.calibration.profile import find_shipped_profile
from levsgl.defaults import CPU_MODEL
from levsgl.models.checkpoint import open_checkpoint
from levsgl.models.identity import ModelIdentity
from levsgl.prompt.chat_template import load_chat_template
from levsgl.prompt.format import load_format
from levsgl.training.export import export
from tests.support.data import NOUL, REPOSITORY_ROOT
from tests.support.servers import serve_app

FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests/release/fixtures"
CHAT_TEMPLATE = (FIXTURE_DIRECTORY / "model/chat_template.jinja").read_text()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "fixtures"))


def render_prompt(name):
    with levsgl.load(name, device="cpu") as decider:
        trace = decider.system_one("item", NOUL).trace
    return trace.prompt(trace.branches[0])


@pytest.mark.parametrize("template_location", ["jinja_file", "tokenizer_config", "whole_tokenizer"])
def test_adapter_chat_template_overrides_the_base_template(template_location):
    template = "Adapter:" + CHAT_TEMPLATE
    if template_location == "jinja_file":
        Path("adapter/chat_template.jinja").write_text(template)
    elif template_location == "tokenizer_config":
        Path("adapter/tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained("model", chat_template=template)
        tokenizer.save_pretrained("adapter")
    assert render_prompt("adapter") == "Adapter:" + render_prompt("model")


def test_adapter_with_changed_base_weights_is_rejected():
    with Path("model/model.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"\1\2\3\4")
    with pytest.raises(levsgl.ModelError, match=r"in model have changed.*on model@\w+, not model@"):
        open_checkpoint("adapter")


def test_checkpoint_profile_for_other_config_is_skipped_with_the_reason(caplog):
    with levsgl.load("adapter", device="cpu") as decider:
        profile = decider.profile.model_copy(update={"identity": decider.identity})
    profile.save("adapter/calibration.json")
    config_path = Path("adapter/adapter_config.json")
    config_path.write_text(config_path.read_text().replace('"lora_alpha": 4', '"lora_alpha": 8'))
    with levsgl.load("adapter", device="cpu") as decider:
        assert decider.profile is None
    assert "its profile was fitted for the adapter config" in caplog.text
    with pytest.raises(levsgl.CalibrationError, match="the adapter config"):
        export("adapter", "export")


@pytest.mark.parametrize("prefix", ["", "\n", "  {% if true %}x{% endif %}"])
def test_template_date_is_fixed_and_other_output_is_unchanged(prefix):
    Path("model/chat_template.jinja").write_text(
        prefix
        + "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}"
        + CHAT_TEMPLATE
    )
    renderer = load_chat_template("model")
    text = renderer.prompt_tokenizer.restore_added_tokens(
        renderer.render([("user", "Hi")], is_closed=True)
    )
    dated_text = renderer.tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], tokenize=False
    )
    assert text == dated_text.replace(f"{datetime.now():%d %b %Y}", "01 Jul 2025")


def test_export_preserves_the_original_dated_template():
    template = "{{ strftime_now('%Y') }}" + CHAT_TEMPLATE
    Path("model/chat_template.jinja").write_text(template)
    full_directory, _ = export("adapter", "export")
    assert (full_directory / "chat_template.jinja").read_text() == template
    assert render_prompt(full_directory).startswith("2025<|start|>")


def test_smollm3_prompt_has_the_fixed_date():
    renderer = load_chat_template("HuggingFaceTB/SmolLM3-3B")
    assert "Today Date: 01 July 2025\n" in renderer.render([("user", "Hi"), ("assistant", "")])


def test_tokenizer_with_custom_code_is_rejected_without_a_prompt(monkeypatch):
    prompts = []
    monkeypatch.setattr("builtins.input", lambda prompt: prompts.append(prompt) or "y")
    Path("model/custom.py").write_text("open('executed', 'w').close()")
    Path("model/config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}})
    )
    Path("model/tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.C", None]}})
    )
    with pytest.raises(levsgl.ModelError, match="custom code, which levsgl never runs"):
        load_chat_template("model")
    assert (prompts, Path("executed").exists()) == ([], False)


@pytest.mark.parametrize(
    ("error_code", "expected_message"),
    [
        ("GatedRepo", "is a gated model; request access .* `hf auth login`"),
        ("RepoNotFound", "if it is private, run `hf auth login`"),
    ],
)
def test_hub_access_error_includes_login_instructions(error_code, expected_message, monkeypatch):
    async def deny_access(scope, receive, send):
        if scope["type"] == "http":
            await JSONResponse({}, 401, {"X-Error-Code": error_code})(scope, receive, send)

    with serve_app(deny_access) as url:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        with pytest.raises(levsgl.ModelError, match=expected_message):
            open_checkpoint("example/restricted")


@pytest.mark.parametrize("has_tokenizer_json", [True, False])
def test_mistral_directory_with_tekken_file_uses_its_chat_template(has_tokenizer_json):
    tokens = [bytes([byte]) for byte in range(256)] + [b"Hi"]
    tekken_config = {
        "config": {
            "pattern": r" ?\w+|\s+|[^\w\s]",
            "num_vocab_tokens": len(tokens),
            "default_vocab_size": len(tokens) + 2,
            "default_num_special_tokens": 2,
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for rank, token in enumerate(tokens)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True}
            for rank, token in enumerate(["<|start|>", "<|end|>"])
        ],
    }
    Path("model/tekken.json").write_text(json.dumps(tekken_config))
    Path("model/config.json").write_text(json.dumps({"model_type": "mistral"}))
    if not has_tokenizer_json:
        Path("model/tokenizer.json").unlink()
    renderer = load_chat_template("model")
    token_ids = renderer.prompt_tokenizer.encode(renderer.render([("user", "Hi")], is_closed=True))
    assert token_ids == tuple(renderer.tokenizer.encode("<|start|>user\nHi<|end|>\n"))
    assert (token_ids[0], token_ids[-2]) == (0, 1)
    Path("model/chat_template.jinja").unlink()
    with pytest.raises(levsgl.ModelError, match="model has no chat template"):
        load_chat_template("model")


def test_default_cpu_model_is_requested_at_the_shipped_profiles_revision(monkeypatch):
    requests = []

    def record_request(name, revision):
        requests.append((name, revision))
        return open_checkpoint("model")

    monkeypatch.setattr("levsgl.loading.open_checkpoint", record_request)
    levsgl.load(device="cpu").close()
    identity = ModelIdentity(model=CPU_MODEL, format=load_format("default").identity)
    assert requests == [(CPU_MODEL, find_shipped_profile(identity).identity.revision)]
