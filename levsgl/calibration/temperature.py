"""Fits temperature scaling by question type and option count, for questions without labels.

log temperature = intercept + the type's offset + growth × log(option count / 2)
"""

__lazy_modules__ = ["scipy.optimize", "scipy.special"]

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from levsgl.calibration.arrays import Array
from levsgl.calibration.calibrator import TemperatureScaling
from levsgl.calibration.model_selection import select_by_one_standard_error
from levsgl.calibration.observation import Observation
from levsgl.protocol.request import QUESTION_TYPES, QuestionType

type ScalingsByQuestionType = dict[QuestionType, TemperatureScaling]

_MAX_FOLD_COUNT = 8


class _Prior(NamedTuple):
    """Prior scales relative to the intercept's. Zero fixes the parameter."""

    offset_scale: float
    exponent_scale: float


# Ordered from the strongest regularization to the weakest.
_PRIORS = [_Prior(0.0, 0.0), _Prior(0.3, 0.0), _Prior(1.0, 0.0), _Prior(1.0, 0.3)]


class _Batch(NamedTuple):
    """The observations of one fold that have the same question type and option count."""

    question_type: QuestionType
    logprobs: Array
    targets: Array


type _Fold = list[_Batch]


def fit_temperature_scalings(
    observations: Sequence[Observation], fixed_scalings: ScalingsByQuestionType
) -> ScalingsByQuestionType:
    """Return `fixed_scalings` plus a scaling for each other question type in `observations`."""
    training_set = [
        observation
        for observation in observations
        if len(observation.logprobs) > 1 and observation.question.type not in fixed_scalings
    ]
    if not (folds := _split_by_task(training_set)):
        return fixed_scalings
    # The result applies to unlabelled questions too, so a small sample is regularized more.
    l2_penalty, prior = 0.01 + 2 / len(training_set), _PRIORS[0]
    if len(folds) > 2:
        losses = [_cross_validate_prior(folds, l2_penalty, candidate) for candidate in _PRIORS]
        prior = _PRIORS[select_by_one_standard_error(np.array(losses))]
    observed_types = {observation.question.type for observation in training_set}
    return fixed_scalings | {
        question_type: scaling
        for question_type, scaling in _fit_with_prior(folds, l2_penalty, prior).items()
        if question_type in observed_types
    }


def build_matrices(observations: Sequence[Observation]) -> tuple[Array, Array]:
    """Return the logprobs and the targets, each of shape (observation count, option count)."""
    return np.array([observation.logprobs for observation in observations]), np.array(
        [observation.target for observation in observations]
    )


def _split_by_task(observations: Sequence[Observation]) -> list[_Fold]:
    """Return one fold per task. A single task is split by question, into up to 8 folds."""
    fold_keys = [o.task for o in observations]
    if len(set(fold_keys)) == 1:
        fingerprints = [o.question.fingerprint() for o in observations]
        indices = {fingerprint: i for i, fingerprint in enumerate(dict.fromkeys(fingerprints))}
        fold_keys = [str(indices[fingerprint] % _MAX_FOLD_COUNT) for fingerprint in fingerprints]
    folds: dict[str, dict[tuple[QuestionType, int], list[Observation]]] = defaultdict(dict)
    for fold_key, observation in zip(fold_keys, observations, strict=True):
        batch_key = (observation.question.type, len(observation.logprobs))
        folds[fold_key].setdefault(batch_key, []).append(observation)
    return [
        [
            _Batch(question_type, *build_matrices(batch))
            for (question_type, _), batch in fold.items()
        ]
        for fold in folds.values()
    ]


def _cross_validate_prior(folds: list[_Fold], l2_penalty: float, prior: _Prior) -> list[float]:
    """Return the log loss of each fold under a fit on the other folds."""
    return [
        _compute_log_loss(_fit_with_prior(folds[:i] + folds[i + 1 :], l2_penalty, prior), fold)
        for i, fold in enumerate(folds)
    ]


def _compute_log_loss(scalings: ScalingsByQuestionType, fold: _Fold) -> float:
    total_loss = 0.0
    for question_type, logprobs, targets in fold:
        temperature = scalings[question_type].get_temperature(logprobs.shape[1])
        total_loss -= (targets * log_softmax(logprobs / temperature, axis=1)).sum()
    return float(total_loss / sum(len(batch.logprobs) for batch in fold))


def _fit_with_prior(
    folds: Sequence[_Fold], l2_penalty: float, prior: _Prior
) -> ScalingsByQuestionType:
    def build_scalings(parameters: Array) -> ScalingsByQuestionType:
        intercept, unscaled_exponent, *offsets = parameters
        return {
            question_type: TemperatureScaling(
                temperature=np.exp(intercept + prior.offset_scale * offset),
                exponent=prior.exponent_scale * unscaled_exponent,
            )
            for question_type, offset in zip(QUESTION_TYPES, offsets, strict=True)
        }

    def compute_objective(parameters: Array) -> float:
        scalings = build_scalings(parameters)
        mean_loss = np.mean([_compute_log_loss(scalings, fold) for fold in folds])
        return float(mean_loss + l2_penalty * parameters @ parameters)

    return build_scalings(minimize(compute_objective, np.zeros(5), bounds=[(-4, 4)] * 5).x)
