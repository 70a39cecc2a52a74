"""The distribution of a fit's answers on its calibration data, to compare with live traffic."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from statistics import quantiles
from typing import Self

from levsgl.calibration.observation import Observation
from levsgl.calibration.stored_model import StoredModel


class AnswerDistribution(StoredModel):
    option_fractions: tuple[float, ...]
    """How often each option was the answer."""
    confidence_edges: tuple[float, ...]
    """The quartiles of the top probability."""
    confidence_fractions: tuple[float, ...]

    @classmethod
    def from_observations(cls, observations: Sequence[Observation]) -> Self:
        confidences = [max(observation.probabilities) for observation in observations]
        edges = tuple(quantiles(confidences))
        option_count = len(observations[0].probabilities)
        return cls(
            option_fractions=_count_fractions(
                (o.predicted_label for o in observations), option_count
            ),
            confidence_edges=edges,
            confidence_fractions=_bin_confidences(confidences, edges),
        )

    def compute_distances(self, answers: Collection[tuple[int, float]]) -> dict[str, float]:
        """Return total variation distances. Each answer is an option index and its probability."""
        options, confidences = zip(*answers, strict=True)
        pairs = {
            "option": (
                self.option_fractions,
                _count_fractions(options, len(self.option_fractions)),
            ),
            "confidence": (
                self.confidence_fractions,
                _bin_confidences(confidences, self.confidence_edges),
            ),
        }
        return {
            kind: sum(abs(a - b) for a, b in zip(*pair, strict=False)) / 2
            for kind, pair in pairs.items()
        }


def _bin_confidences(confidences: Iterable[float], edges: Sequence[float]) -> tuple[float, ...]:
    return _count_fractions((bisect_left(edges, x) for x in confidences), len(edges) + 1)


def _count_fractions(indices: Iterable[int], bin_count: int) -> tuple[float, ...]:
    counts = Counter(indices)
    return tuple(round(counts[index] / counts.total(), 4) for index in range(bin_count))
