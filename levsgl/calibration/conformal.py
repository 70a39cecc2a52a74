"""Finite-sample guarantees, computed from labels that were held out of the fit.

The promise is about rows, but a repeated row may be a copy and not an independent sample. So the
sample size is the number of distinct held-out states, and a rate is the worse of two estimates:
one over those states, and one over rows.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from levsgl.calibration.stored_model import StoredModel
from levsgl.utils.fields import create_optional_field

SIGNIFICANCE_LEVEL = 0.1
"""The probability, over the sampling of labels, that a certified threshold exceeds `max_error`."""
_ROUNDING_ODDS_RATIO = 1.13
"""The change in odds that moves 0.5 by 0.03, which bounds the rounding between engine calls."""
_EPSILON = 1e-9
_MAX_SAMPLE_SCALE = 1e4
_MAX_CACHED_THRESHOLD_COUNT = 4096


class Prediction(NamedTuple):
    top_probability: float
    is_error: bool
    true_label_probability: float
    true_label: int | None
    weight: PositiveFloat = 1.0
    """Proportional to the fraction of rows that this prediction represents."""
    is_recurring: bool = False


class Sample:
    """The evidence for all the options, or for the rows of one true option."""

    def __init__(self, states: Sequence[Prediction], rows: Sequence[Prediction]) -> None:
        self.states, self.rows = states, rows

    def count_errors(self, threshold: float) -> tuple[float, int]:
        """Return the effective error count and the sample size of the answers at `threshold`."""
        states = [state for state in self.states if state.top_probability >= threshold]
        # Rounding moves all the rows of a recurring state across the threshold together.
        error_threshold = _lower_by_rounding(threshold)
        rows = [
            row
            for row in self.rows
            if row.top_probability
            >= (error_threshold if row.is_recurring and row.is_error else threshold)
        ]
        row_error_rate = compute_row_rate(rows, lambda row: row.is_error)
        state_error_count = sum(state.is_error for state in states)
        return max(state_error_count, row_error_rate * len(states)), len(states)

    def find_set_threshold(self, coverage: float) -> float | None:
        """Return the split conformal threshold, or None if `coverage` needs a larger sample."""
        rank = min(len(self.states), math.floor((len(self.states) + 1) * (1 - coverage) + _EPSILON))
        if rank < 1:
            return None
        scores = sorted(
            (_lower_by_rounding(p) if is_recurring else p, weight)
            for _, _, p, _, weight, is_recurring in self.rows
        )
        weight_sums = list(accumulate(weight for _, weight in scores))
        max_missed_weight = weight_sums[-1] * ((rank - 1) / len(self.states) + _EPSILON)
        row_threshold = next(
            score
            for (score, _), weight_sum in zip(scores, weight_sums, strict=True)
            if weight_sum > max_missed_weight
        )
        state_threshold = sorted(state.true_label_probability for state in self.states)[rank - 1]
        return min(state_threshold, row_threshold)


class Evidence(StoredModel):
    """One prediction per held-out state, sorted by `top_probabilities`, ascending."""

    thresholds: tuple[float, ...] = Field(min_length=1)
    """Candidate thresholds, which depend on no held-out label."""
    top_probabilities: tuple[float, ...] = Field(
        min_length=1, validation_alias="top", serialization_alias="top"
    )
    """The probability of each predicted label."""
    is_error: tuple[bool, ...] = Field(validation_alias="wrong", serialization_alias="wrong")
    true_label_probabilities: tuple[float, ...] = Field(
        validation_alias="truth", serialization_alias="truth"
    )
    true_labels: tuple[NonNegativeInt, ...] | None = create_optional_field()
    """None in a fit from levsgl 0.1."""
    rows: tuple[Prediction, ...] | None = create_optional_field()
    """Predictions weighted by their frequency in the data. None if all states are as frequent."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        columns = {
            "wrong": self.is_error,
            "truth": self.true_label_probabilities,
            "true_labels": self.true_labels,
        }
        for key, column in columns.items():
            if column is not None and len(column) != self.label_count:
                raise ValueError(f"{key} has {len(column)} values, but top has {self.label_count}")
        if any(left > right for left, right in pairwise(self.top_probabilities)):
            raise ValueError("top is not in ascending order")
        if self.rows is not None and not {row.true_label for row in self.rows} >= set(
            self.true_labels or [None]
        ):
            raise ValueError("rows does not have every label of true_labels")
        return self

    @property
    def label_count(self) -> int:
        """The number of distinct held-out states."""
        return len(self.top_probabilities)

    @cached_property
    def sample(self) -> Sample:
        true_labels = self.true_labels or [None] * self.label_count
        columns = self.top_probabilities, self.is_error, self.true_label_probabilities, true_labels
        states = [Prediction(*values) for values in zip(*columns, strict=True)]
        return Sample(states, self.rows or states)

    @cached_property
    def threshold_cache(self) -> dict[tuple[object, ...], float | None]:
        return {}

    def get_sample(self, option_index: int | None) -> Sample:
        """Return the evidence whose true label is `option_index`, or all of it for None."""
        if option_index is None:
            return self.sample
        return Sample(
            [state for state in self.sample.states if state.true_label == option_index],
            [row for row in self.sample.rows if row.true_label == option_index],
        )

    def find_threshold(
        self, max_error: float, option_indices: Sequence[int | None] = (None,)
    ) -> float | None:
        """Return the lowest threshold certified for the error rate `max_error`, or None.

        Each candidate gets an exact binomial test, with a Bonferroni correction. It must pass for
        all of `option_indices`: an intersection-union test, which needs no further correction.
        """

        def search() -> float | None:
            samples = [self.get_sample(index) for index in option_indices]
            for threshold in sorted(self.thresholds):
                if all(self._passes_test(*s.count_errors(threshold), max_error) for s in samples):
                    return threshold
            return None

        return self._get_cached(("error", max_error, *option_indices), search)

    def get_set_threshold(self, coverage: float, option_index: int | None = None) -> float | None:
        """Return the minimum probability of an option in a set of `coverage`, or None."""
        return self._get_cached(
            ("set", coverage, option_index),
            lambda: self.get_sample(option_index).find_set_threshold(coverage),
        )

    def estimate_sample_scale(
        self, max_error: float, option_indices: Sequence[int | None] = (None,)
    ) -> float | None:
        """Return how many times larger a sample with these error rates must be to certify.

        Return None if the rates are too high for a sample of any size.
        """
        samples = [self.get_sample(index) for index in option_indices]
        counts_by_threshold = [[s.count_errors(t) for s in samples] for t in self.thresholds]
        scale = 1.0
        while (scale := scale * 1.05) < _MAX_SAMPLE_SCALE:
            if any(
                all(
                    error_count < max_error * size
                    and self._passes_test(error_count * scale, int(size * scale), max_error)
                    for error_count, size in counts
                )
                for counts in counts_by_threshold
            ):
                return scale
        return None

    def _passes_test(self, error_count: float, sample_size: int, max_error: float) -> bool:
        from scipy.special import bdtr  # Local, because loading any model imports this module.

        rounded_error_count = math.ceil(error_count - _EPSILON)
        return rounded_error_count < sample_size and bool(
            bdtr(rounded_error_count, sample_size, max_error)
            <= SIGNIFICANCE_LEVEL / len(self.thresholds)
        )

    def _get_cached(
        self, key: tuple[object, ...], compute: Callable[[], float | None]
    ) -> float | None:
        try:
            return self.threshold_cache[key]
        except KeyError:
            if len(self.threshold_cache) >= _MAX_CACHED_THRESHOLD_COUNT:
                self.threshold_cache.clear()
            return self.threshold_cache.setdefault(key, compute())


def compute_row_rate(rows: Sequence[Prediction], predicate: Callable[[Prediction], bool]) -> float:
    """Return the weighted fraction of `rows` that satisfy `predicate`, or 0 if there are none."""
    total_weight = sum(row.weight for row in rows)
    return sum(row.weight for row in rows if predicate(row)) / total_weight if rows else 0.0


def _lower_by_rounding(probability: float) -> float:
    return probability / (probability + (1 - probability) * _ROUNDING_ODDS_RATIO)
