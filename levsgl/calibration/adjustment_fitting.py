"""Fits an `Adjustment` for Nouls or for Scores, on the labels of several tasks."""

__lazy_modules__ = ["scipy.optimize"]

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from levsgl.calibration.adjustment import MIN_SMOOTHED_LEVEL_COUNT, Adjustment
from levsgl.calibration.arrays import Array
from levsgl.calibration.observation import MIN_PROBABILITY, Observation
from levsgl.protocol.request import QuestionType

_MIN_TASK_COUNT = 3
# The bias of a single task would be its label prior, which does not transfer.
_MIN_NOUL_TASK_COUNT = 2
_MIN_OBSERVATION_COUNT = 30


def fit_adjustment(
    observations: Sequence[Observation], question_type: QuestionType
) -> Adjustment | None:
    """Return the adjustment for `question_type`, or None if `observations` cannot support one."""
    is_noul = question_type == "noul"
    rows = [
        observation
        for observation in observations
        if observation.question.type == question_type
        and (is_noul or len(observation.logprobs) >= MIN_SMOOTHED_LEVEL_COUNT)
    ]
    row_counts = Counter(row.task for row in rows)
    if (
        question_type == "choice"
        or len({observation.task for observation in observations}) < _MIN_TASK_COUNT
        or len(rows) < _MIN_OBSERVATION_COUNT
        or (is_noul and len(row_counts) < _MIN_NOUL_TASK_COUNT)
    ):
        return None
    task_weights = np.array([1 / row_counts[row.task] for row in rows]) / len(row_counts)

    def build_adjustment(parameters: Array) -> Adjustment:
        log_temperature, value = parameters.tolist()
        fields = {"bias" if is_noul else "bandwidth": value}
        return Adjustment(temperature=math.exp(log_temperature), **fields)

    def compute_objective(parameters: Array) -> float:
        predict = build_adjustment(parameters).compute_probabilities
        log_likelihoods = [
            np.dot(row.target, np.log(np.maximum(predict(row.logprobs), MIN_PROBABILITY)))
            for row in rows
        ]
        l2_penalty = 0.01 + 2 / len(rows)
        return float(l2_penalty * parameters @ parameters - task_weights @ log_likelihoods)

    bounds = [(-4, 4), (-4, 4) if is_noul else (0.01, 1)]
    return build_adjustment(minimize(compute_objective, [0, 0.2], bounds=bounds).x)
