"""Loading adapters, quantized checkpoints, and repositories that cannot be loaded."""

import json
import shutil

import httpx2
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import levsgl
from levsgl.models.checkpoint import Checkpoint, CheckpointSettings, open_checkpoint
from levsgl.models.weights import load_config, load_weights
from levsgl.prompt.format import load_format
from tests.support.data import QUESTIONS, STATE
from tests.support.models import ReferenceModel

CPU_DEVICE = torch.device("cpu")
CPU_OPTIONS = {"calibration": False, "device": "cpu"}


def save_random_adapter(reference, adapter_directory, **lora_options):
    """Add an unmerged LoRA with random weights to `reference.model`, and save it."""
    torch.manual_seed(0)
    reference.model = get_peft_model(reference.model, LoraConfig(r=4, **lora_options)).eval()
    for name, weight in reference.model.named_parameters():
        if "lora_" in name:
            weight.data.normal_(0, 0.1)
    reference.model.save_pretrained(adapter_directory, save_embedding_layers=False)


@pytest.mark.filterwarnings("ignore:.*(tie|tied).*:UserWarning")
@pytest.mark.parametrize(
    "lora_options",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head", "embed_tokens", "q_proj"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_lora_on_tied_embeddings_matches_the_unmerged_model(
    tiny_model_directory, tmp_path, lora_options
):
    reference = ReferenceModel(tiny_model_directory("smollm3"))
    assert reference.model.lm_head.weight is reference.model.model.embed_tokens.weight
    save_random_adapter(reference, tmp_path, **lora_options)
    with levsgl.load(tmp_path, **CPU_OPTIONS) as decider:
        reference.assert_matches(decider.system_one(STATE, QUESTIONS))


def test_lora_on_other_modules_preserves_tied_embeddings(tiny_model_directory, tmp_path):
    reference = ReferenceModel(tiny_model_directory("smollm3"))
    save_random_adapter(reference, tmp_path, target_modules=["q_proj"])
    model = load_weights(open_checkpoint(str(tmp_path)), torch.float32, CPU_DEVICE)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("auto_class", "target_modules"),
    [
        (transformers.AutoModelForImageTextToText, "all-linear"),
        (transformers.AutoModelForImageTextToText, r"model\.language_model\..*\.up_proj"),
        (transformers.AutoModelForCausalLM, "all-linear"),
    ],
)
def test_lora_on_either_qwen3_5_class_matches_the_unmerged_model(
    tiny_model_directory, tmp_path, auto_class, target_modules
):
    reference = ReferenceModel(tiny_model_directory("qwen3.5-multimodal"), auto_class)
    save_random_adapter(reference, tmp_path, target_modules=target_modules)
    with levsgl.load(tmp_path, **CPU_OPTIONS) as decider:
        reference.assert_matches(decider.system_one(STATE, QUESTIONS))


def test_adapter_with_missing_keys_raises_model_error(tiny_model_directory, tmp_path):
    save_random_adapter(ReferenceModel(tiny_model_directory()), tmp_path, target_modules=["q_proj"])
    path = tmp_path / "adapter_model.safetensors"
    save_file(
        {key: tensor for key, tensor in load_file(path).items() if "layers.2" not in key}, path
    )
    with pytest.raises(levsgl.ModelError, match=r"missing adapter keys.*layers\.2"):
        levsgl.load(tmp_path, **CPU_OPTIONS)


@pytest.mark.parametrize("model_type", ["custom", "vit"])
def test_remote_code_is_rejected_without_prompt_or_execution(tmp_path, monkeypatch, model_type):
    """For "vit", transformers has a config class and lacks only the causal model."""
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": model_type, "auto_map": auto_map})
    )
    (tmp_path / "custom.py").write_text("")
    input_prompts = []
    monkeypatch.setattr("builtins.input", lambda prompt: input_prompts.append(prompt) or "n")
    with pytest.raises(levsgl.ModelError, match="never runs remote code"):
        load_weights(open_checkpoint(str(tmp_path)), torch.float32, CPU_DEVICE)
    assert input_prompts == []


@pytest.mark.parametrize("scheme_name", ["W4A16", "W8A16", "FP8_DYNAMIC"])
def test_compressed_tensors_checkpoint_matches_its_quantized_weights(
    tiny_model_directory, tmp_path, scheme_name
):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        fake_quantize,
        preset_name_to_scheme,
    )

    model_directory = shutil.copytree(tiny_model_directory(), tmp_path / "quantized")
    model, reference = ReferenceModel(model_directory).model, ReferenceModel(tiny_model_directory())
    scheme = preset_name_to_scheme(scheme_name, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = 16
    config = QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data.fill_(2**-4)
            reference.model.get_submodule(name).weight.data = fake_quantize(
                module.weight.data, module.weight_scale.data, None, scheme.weights
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(model_directory)
    compressor.update_config(model_directory)
    assert any("weight_scale" in key for key in load_file(model_directory / "model.safetensors"))
    with levsgl.load(model_directory, **CPU_OPTIONS) as decider:
        reference.assert_matches(decider.system_one(STATE, QUESTIONS))


def test_gated_repository_error_includes_login_instructions(monkeypatch, tmp_path):
    transport = httpx2.MockTransport(
        lambda request: httpx2.Response(401, headers={"X-Error-Code": "GatedRepo"})
    )
    client = httpx2.Client(transport=transport)
    monkeypatch.setattr("huggingface_hub.utils._http._GLOBAL_CLIENT", client)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    settings = CheckpointSettings(format=load_format("default"))
    with pytest.raises(levsgl.ModelError, match=r"'example/gated'.* is gated.*hf auth login"):
        load_config(Checkpoint("example/gated", None, settings, tmp_path))
