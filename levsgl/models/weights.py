"""Loads a checkpoint's weights as a plain transformers causal language model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pickle import UnpicklingError
from textwrap import shorten
from typing import cast

import torch
from huggingface_hub.errors import GatedRepoError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils.hub import cached_file

from levsgl.errors import ModelError, get_first_line
from levsgl.models.checkpoint import Checkpoint
from levsgl.models.decision_checkpoints import READOUT_FILE_NAME

_MAX_QUOTED_ERROR_LENGTH = 400
_DEFAULT_MAX_MODEL_LENGTH = 32_768


def load_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    """Return the config of the text model in `checkpoint`, or in an adapter's base."""
    return _load_full_config(*checkpoint.weights).get_text_config()


def load_weights(
    checkpoint: Checkpoint, dtype: torch.dtype | None, device: torch.device
) -> PreTrainedModel:
    """Return the model in evaluation mode, dequantized, and with its adapter merged if any.

    With no `dtype` the weights keep their stored one, and so stay memory-mapped.
    """
    with _translate_load_errors(checkpoint.name):
        if checkpoint.base:
            model = _load_merged_adapter(checkpoint, dtype)
        elif checkpoint.readout_token_ids:
            model = _load_model_with_readout(checkpoint, dtype)
        else:
            model = _load_model(*checkpoint.weights, dtype)
        nn.Module.to(model, device)
        model.eval()
    return model


def get_max_model_length(model: PreTrainedModel) -> int:
    max_position_count = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return max_position_count or _DEFAULT_MAX_MODEL_LENGTH


def _load_full_config(name: str, revision: str | None) -> PreTrainedConfig:
    with _translate_load_errors(name):
        config: PreTrainedConfig = AutoConfig.from_pretrained(
            name, revision=revision, trust_remote_code=False
        )
    return config


def _load_model(
    name: str,
    revision: str | None,
    dtype: torch.dtype | None,
    *,
    is_multimodal: bool = False,
    has_lm_head: bool = True,
) -> PreTrainedModel:
    config = _load_full_config(name, revision)
    quantization = getattr(config, "quantization_config", None) or {}
    if quantization.get("quant_method") == "compressed-tensors":
        # The engine and LoRA merging need dense weights.
        quantization["dequantize"] = True
    if not has_lm_head:
        # Tied, so that no head is reported missing or initialized.
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
    auto_class = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    result = auto_class.from_pretrained(
        name,
        revision=revision,
        config=config,
        dtype=dtype or "auto",
        trust_remote_code=False,
        output_loading_info=True,
    )
    model, loading_info = cast(tuple[PreTrainedModel, dict[str, set[str]]], result)
    if missing_keys := loading_info["missing_keys"]:
        raise ModelError(f"{name} lacks {len(missing_keys)} weights, such as {min(missing_keys)}")
    return model


def _load_model_with_readout(checkpoint: Checkpoint, dtype: torch.dtype | None) -> PreTrainedModel:
    """Return a bare backbone, with an LM head that is zero outside the rows of its readout."""
    name, revision = checkpoint.weights
    is_multimodal = hasattr(_load_full_config(name, revision), "text_config")
    model = _load_model(name, revision, dtype, is_multimodal=is_multimodal, has_lm_head=False)
    readout = load_file(str(cached_file(name, READOUT_FILE_NAME, revision=revision)))["weight"]
    lm_head = model.get_output_embeddings()
    weight = torch.zeros_like(lm_head.weight, requires_grad=False)
    weight[list(checkpoint.readout_token_ids)] = readout.to(weight.dtype)
    lm_head.weight = nn.Parameter(weight, requires_grad=False)
    return model


def _load_merged_adapter(checkpoint: Checkpoint, dtype: torch.dtype | None) -> PreTrainedModel:
    from peft import PeftModel, load_peft_weights
    from peft.tuners.tuners_utils import BaseTuner

    name, revision = checkpoint.name, checkpoint.revision
    # The keys name the modules of the class that the adapter was trained on. For Qwen3.5, that can
    # be the multimodal class, which `AutoModelForCausalLM` does not return.
    is_multimodal = any(
        ".language_model." in key for key in load_peft_weights(name, "cpu", revision=revision)
    )
    model = _load_model(*checkpoint.weights, dtype, is_multimodal=is_multimodal)
    peft_model = PeftModel.from_pretrained(
        model, name, revision=revision, strict_adapter_check="error"
    )
    _untie_adapted_embeddings(model)
    return cast(PreTrainedModel, cast(BaseTuner, peft_model.base_model).merge_and_unload())


def _untie_adapted_embeddings(model: PreTrainedModel) -> None:
    """Give the head its own weight where merging into it or the embedding would change both."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    embedding, lm_head = (
        layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer for layer in layers
    )
    if [embedding, lm_head] != layers and lm_head.weight is embedding.weight:
        lm_head.weight = nn.Parameter(lm_head.get_parameter("weight").clone(), requires_grad=False)
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False


@contextmanager
def _translate_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except (SafetensorError, UnpicklingError, EOFError) as error:
        raise ModelError(
            f"cannot load {name!r}: a weights file is truncated or corrupt "
            f"({_describe_load_error(error)})"
        ) from None
    except (ImportError, OSError, ValueError, RuntimeError) as error:
        raise ModelError(f"cannot load {name!r}: {_describe_load_error(error)}") from None


def _describe_load_error(error: Exception) -> str:
    if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
        return (
            "the repository is gated; request access on its Hugging Face page, "
            "then run `hf auth login` or set HF_TOKEN"
        )
    if "trust_remote_code" in str(error):
        return "it needs the Python code in its repository, and levsgl never runs remote code"
    if isinstance(error, ImportError) and error.name == "peft":
        return f"{get_first_line(error)}; install levsgl's train extra"
    # An error about an adapter's keys lists all of them on one line.
    return shorten(get_first_line(error), _MAX_QUOTED_ERROR_LENGTH)
