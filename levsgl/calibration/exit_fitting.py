"""Selects the depth of an early exit, and the confidence above which effort "auto" takes it."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from levsgl.calibration.arrays import Array
from levsgl.calibration.layer_fitting import LayerFit, fit_layer
from levsgl.calibration.observation import Observation, merge_states
from levsgl.calibration.question_calibration import EarlyExit

_DEPTH_FRACTIONS = (0.35, 0.45, 0.5, 0.55, 0.65, 0.8)
# The Brier score that running every layer is worth. A tenth of them is then about 0.7 points of
# accuracy.
_FULL_DEPTH_PENALTY = 0.1
_MAX_SELECTION_STATE_COUNT = 500
_MAX_ACCURACY_LOSS = 0.01


def get_candidate_depths(layer_count: int) -> tuple[int, ...]:
    """Return the exit depths to compare for a model of `layer_count` layers, ascending."""
    depths = {round(fraction * layer_count) for fraction in _DEPTH_FRACTIONS}
    return tuple(sorted(depths - {0, layer_count}))


def select_exit_depth(
    training_sets: Iterable[Sequence[Observation]], depth_fractions: Mapping[int, float]
) -> int:
    """Return the depth with the lowest sum of cross-validated Brier score and depth penalty.

    `depth_fractions` maps each candidate to its fraction of the model's layers.
    """
    samples = [
        random.Random(0).sample(states, min(len(states), _MAX_SELECTION_STATE_COUNT))
        for states in map(merge_states, training_sets)
    ]

    def compute_objective(depth: int) -> float:
        fits = (fit_layer(sample, depth, {}) for sample in samples)
        errors = [np.subtract(*_build_matrices(fit.held_out_states)) for fit in fits]
        brier_score = np.mean([(error**2).sum(axis=1).mean() for error in errors])
        return float(brier_score) + _FULL_DEPTH_PENALTY * depth_fractions[depth]

    return min(depth_fractions, key=compute_objective)


def add_early_exit(full_fit: LayerFit, exit_fit: LayerFit) -> LayerFit:
    """Return `full_fit` with the lowest exit threshold that loses at most a point of accuracy."""
    (full_probabilities, targets), (exit_probabilities, _) = (
        _build_matrices(fit.held_out_states) for fit in (full_fit, exit_fit)
    )
    # Labels alone are noisy, and the full model's probabilities alone overrate its answers.
    truth = (targets + full_probabilities) / 2
    row_indices = np.arange(len(truth))
    losses = (
        truth[row_indices, full_probabilities.argmax(axis=1)]
        - truth[row_indices, exit_probabilities.argmax(axis=1)]
    )
    confidences = exit_probabilities.max(axis=1)
    order = np.argsort(-confidences)
    is_acceptable = np.maximum.accumulate(losses[order].cumsum()) <= _MAX_ACCURACY_LOSS * len(order)
    if not is_acceptable[0]:
        return full_fit
    threshold = float(confidences[order][is_acceptable][-1])
    early_exit = EarlyExit(threshold=threshold, calibration=exit_fit.calibration)
    return LayerFit(
        full_fit.calibration.model_copy(update={"early_exit": early_exit}),
        [
            replace(state, probabilities=exit_state.probabilities)
            if confidence >= threshold
            else state
            for state, exit_state, confidence in zip(
                full_fit.held_out_states, exit_fit.held_out_states, confidences, strict=True
            )
        ],
    )


def _build_matrices(states: Sequence[Observation]) -> tuple[Array, Array]:
    """Return the probabilities and the targets of `states`."""
    return np.array([s.probabilities for s in states]), np.array([s.target for s in states])
