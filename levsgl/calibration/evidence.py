"""Splits labels into a training set and a held-out set, and builds `Evidence` from them."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from levsgl.calibration.conformal import Evidence, Prediction
from levsgl.calibration.observation import Observation

_THRESHOLD_QUANTILES = (0.15, 0.3, 0.5, 0.7, 0.85)


def is_held_out(observation: Observation, certify: float) -> bool:
    """Return whether `observation` is in the held-out fraction `certify` of the states.

    This is independent of its label and its row index, so a refit makes the same split.
    """
    digest = hashlib.sha256(observation.group.encode()).digest()
    return not observation.is_selected and int.from_bytes(digest[:4]) / 2**32 < certify


def build_evidence(
    training_set: Sequence[Observation], rows: Sequence[Observation], certify: float
) -> Evidence | None:
    """Return the evidence in `rows`, the calibrated observations on both sides of the split."""
    rows = [row for row in rows if not (row.is_model_labelled or row.is_selected)]
    held_out_rows = {row.group: row for row in reversed(rows) if is_held_out(row, certify)}
    if not held_out_rows:
        return None
    states = sorted(map(_build_prediction, held_out_rows.values()))
    # Rows that were selected for being uncertain would put every candidate too low. The quantiles
    # of the held-out rows use none of their labels, so the tests remain valid.
    has_selected_rows = any(observation.is_selected for observation in training_set)
    sample = held_out_rows.values() if has_selected_rows else training_set
    quantiles = np.quantile([max(row.probabilities) for row in sample], _THRESHOLD_QUANTILES)
    weighted_rows = _weight_rows(rows, set(held_out_rows))
    return Evidence(
        thresholds=tuple(sorted({0.0, *quantiles.tolist()})),
        top_probabilities=tuple(state.top_probability for state in states),
        is_error=tuple(state.is_error for state in states),
        true_label_probabilities=tuple(state.true_label_probability for state in states),
        true_labels=tuple(state.true_label or 0 for state in states),
        rows=None if weighted_rows == _merge_equal_predictions(states) else weighted_rows,
    )


def _weight_rows(rows: Sequence[Observation], held_out_groups: set[str]) -> tuple[Prediction, ...]:
    """Return a stratified sample whose weights reproduce each state's fraction of `rows`.

    A recurring state is included from either side of the split: it will arrive again, and get the
    same answer. The other held-out states are weighted up to represent their whole stratum.
    """
    row_counts = Counter(row.group for row in rows)
    min_row_count = min(row_counts.values())  # 2 in a file that was concatenated with itself.
    rare_groups = {group for group, count in row_counts.items() if count == min_row_count}
    sampled_groups = rare_groups & held_out_groups or rare_groups
    recurring_weight = len(sampled_groups) / len(rare_groups)
    predictions = [
        _build_prediction(row)._replace(is_recurring=row.group not in rare_groups)
        for row in rows
        if row.group in sampled_groups or row.group not in rare_groups
    ]
    return tuple(
        p._replace(weight=p.weight / min_row_count * (recurring_weight if p.is_recurring else 1))
        for p in _merge_equal_predictions(predictions)
    )


def _merge_equal_predictions(predictions: Sequence[Prediction]) -> tuple[Prediction, ...]:
    counts = sorted(Counter(predictions).items())
    return tuple(prediction._replace(weight=float(count)) for prediction, count in counts)


def _build_prediction(observation: Observation) -> Prediction:
    probabilities, true_label = observation.probabilities, observation.true_label
    return Prediction(
        max(probabilities), not observation.is_correct, probabilities[true_label], true_label
    )
