"""The model families that run on the radix tree, by transformers' `model_type`.

The tree runs a model's own forward pass, so an entry states only what happens outside of it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import Tensor
from transformers import PreTrainedConfig

from levsgl.models.longrope import get_longrope_threshold


def _get_unmodified_logits(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    return logits


def _scale_logits(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    return logits / float(config.logits_scaling)


def _soft_cap_logits(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    # Gemma 3's multimodal config has no such field, and its class applies no cap.
    logit_softcap: float | None = getattr(config, "final_logit_softcapping", None)
    return logits if logit_softcap is None else (logits / logit_softcap).tanh() * logit_softcap


def _soft_cap_logits_by_text_config(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    return _soft_cap_logits(logits, config.get_text_config())


@dataclass(frozen=True)
class ModelFamily:
    transform_logits: Callable[[Tensor, PreTrainedConfig], Tensor] = _get_unmodified_logits
    """What a model with the given top-level config applies to the output of `lm_head`."""
    final_norm_name: str = "norm"
    """The decoder's module between its last layer and `lm_head`."""
    can_defer_mlp: bool = True
    """Whether a layer ends by adding its MLP's output for the residual stream after attention."""
    supports_cuda_graphs: bool = True
    """False where tensor shapes depend on the data, as in expert layers."""
    can_resume: bool = True
    """Whether a layer needs nothing of the earlier ones but the residual stream."""


_GEMMA_4 = ModelFamily(
    _soft_cap_logits_by_text_config,
    can_defer_mlp=False,
    supports_cuda_graphs=False,
    can_resume=False,
)
MODEL_FAMILIES = {
    "gemma3_text": ModelFamily(_soft_cap_logits),
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
    "granite": ModelFamily(_scale_logits),
    "lfm2": ModelFamily(final_norm_name="embedding_norm"),
    "llama": ModelFamily(),
    "mistral": ModelFamily(),
    "olmo2": ModelFamily(),
    "phi": ModelFamily(final_norm_name="final_layernorm", can_defer_mlp=False),
    "phi3": ModelFamily(),
    "qwen2": ModelFamily(),
    "qwen3": ModelFamily(),
    "qwen3_5_moe_text": ModelFamily(supports_cuda_graphs=False),
    "qwen3_5_text": ModelFamily(),
    "qwen3_moe": ModelFamily(supports_cuda_graphs=False),
    "smollm3": ModelFamily(),
}


def find_model_family(config: PreTrainedConfig) -> ModelFamily | None:
    """Return the family of the text model `config`, or None if the tree cannot run it exactly."""
    family = MODEL_FAMILIES.get(config.model_type)
    if family is None or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        return None
    # These rotary embeddings branch on the positions. A dynamic one changes only beyond
    # `max_position_embeddings`, which no prompt reaches.
    rope_type = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if rope_type == "dynamic" or get_longrope_threshold(config):
        return replace(family, supports_cuda_graphs=False)
    return family
