"""What a model gives at the answer position, after its last layer or at an early exit."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

FINAL_LAYER = -1
"""The last layer that an effort runs. Any other layer is named by its depth, from 1."""

type HiddenState = NDArray[np.float16]
"""The output of the final norm. Saved runs store float16, so every path rounds to it."""


class LayerOutput(NamedTuple):
    logprobs: list[float]
    hidden_state: HiddenState | None = None


type LayerOutputs = dict[int, LayerOutput]
"""Keyed by layer."""
