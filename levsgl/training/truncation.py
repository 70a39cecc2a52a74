"""Removes the decoder layers after a model's early exit."""

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from levsgl.errors import ModelError
from levsgl.models.registry import find_model_family

_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention"}
_PER_LAYER_FIELDS = ("layer_types", "no_rope_layers")
_LAYER_INDEX_FIELDS = ("full_attn_idxs", "mlp_only_layers")
# Gemma 4's embedding sizes, KV sharing and last layer's type all depend on its layer count.
_UNSUPPORTED_MODEL_TYPES = {"gemma4_text", "gemma4_unified_text"}


def check_truncation_support(config: PreTrainedConfig, layer_count: int) -> None:
    """Raise `ModelError` unless the text model `config` runs exactly with `layer_count` layers."""
    if not find_model_family(config) or config.model_type in _UNSUPPORTED_MODEL_TYPES:
        raise ModelError(
            f"levsgl cannot truncate this {config.model_type} model at its exit_depth; "
            'use effort "low" on the embedded engine'
        )
    layer_types = getattr(config, "layer_types", None)
    if layer_types and _ATTENTION_LAYER_TYPES.isdisjoint(layer_types[:layer_count]):
        raise ModelError(
            f"the first {layer_count} layers of this {config.model_type} model include no "
            "attention layer, which a KV cache requires; train with a larger --exit-depth"
        )


def truncate_model(model: PreTrainedModel, layer_count: int) -> None:
    """Keep the first `layer_count` decoder layers of `model`, and update its config to match."""
    config, decoder = model.config.get_text_config(), model.get_decoder()
    decoder.layers = nn.ModuleList(list(decoder.layers)[:layer_count])
    config.num_hidden_layers = layer_count
    for name in _PER_LAYER_FIELDS:
        if per_layer_values := getattr(config, name, None):
            setattr(config, name, per_layer_values[:layer_count])
    for name in _LAYER_INDEX_FIELDS:
        if indices := getattr(config, name, None):
            setattr(config, name, [index for index in indices if index < layer_count])
