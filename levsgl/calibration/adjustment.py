"""General corrections beyond a temperature: a Noul's bias, and smoothing of a Score's levels."""

import math
from collections.abc import Sequence
from functools import lru_cache

from pydantic import NonNegativeFloat, PositiveFloat

from levsgl.calibration.stored_model import StoredModel
from levsgl.utils.numeric import softmax

MIN_SMOOTHED_LEVEL_COUNT = 3


class Adjustment(StoredModel):
    temperature: PositiveFloat
    bias: float = 0.0
    """Added to the logit of the first option, which for a Noul is yes."""
    bandwidth: NonNegativeFloat = 0.0
    """The standard deviation of a Gaussian kernel over the levels, relative to their range."""

    def can_apply(self, option_count: int) -> bool:
        return not self.bandwidth or option_count >= MIN_SMOOTHED_LEVEL_COUNT

    def compute_probabilities(self, logprobs: Sequence[float]) -> list[float]:
        logits = [logprob / self.temperature for logprob in logprobs]
        probabilities = softmax([logits[0] + self.bias, *logits[1:]])
        if not self.bandwidth:
            return probabilities
        return [
            min(1.0, math.sumprod(probabilities, column))
            for column in _build_kernel(len(logits), self.bandwidth)
        ]


@lru_cache(maxsize=64)
def _build_kernel(level_count: int, bandwidth: float) -> list[tuple[float, ...]]:
    """Return, for each level, the fraction of every level's probability that it receives."""
    levels, deviation = range(level_count), bandwidth * (level_count - 1)
    rows = [softmax([-(((i - j) / deviation) ** 2) / 2 for j in levels]) for i in levels]
    return list(zip(*rows, strict=True))
