"""LongRoPE for a forward pass that holds parts of prompts, or several prompts.

The rotary embedding takes its long factors for every token of a prompt that is longer than a
threshold. transformers infers that from the largest position in the forward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig


def get_longrope_threshold(config: PreTrainedConfig) -> int | None:
    """Return the longest prompt, in tokens, with short factors. None without LongRoPE."""
    parameters = getattr(config, "rope_parameters", None) or {}
    # Some families have one set of parameters for each layer type.
    for candidate in (parameters, *parameters.values()):
        if isinstance(candidate, dict) and candidate.get("rope_type") == "longrope":
            return int(candidate["original_max_position_embeddings"])
    return None


@contextmanager
def select_longrope_factors(decoder: nn.Module, threshold: int, is_long: Tensor) -> Iterator[None]:
    """Make `decoder` use long factors where `is_long`, which broadcasts to [batch, tokens]."""
    rotary_embedding = decoder.get_submodule("rotary_emb")
    forward = rotary_embedding.forward

    def compute_cos_and_sin(
        x: Tensor, position_ids: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, ...]:
        # One extra position at `threshold` selects the long factors.
        long_positions = nn.functional.pad(position_ids, (0, 1), value=threshold)
        long_outputs = forward(x, long_positions, *args, **kwargs)
        short_outputs = forward(x, position_ids.clamp(max=threshold - 1), *args, **kwargs)
        return tuple(
            torch.where(is_long[..., None], long_output[:, :-1], short_output)
            for long_output, short_output in zip(long_outputs, short_outputs, strict=True)
        )

    rotary_embedding.forward = compute_cos_and_sin
    try:
        yield
    finally:
        rotary_embedding.forward = forward
