"""The general Noul bias and Score smoothing."""

import random
from dataclasses import replace

import numpy as np
import pytest

from levsgl.calibration.adjustment import Adjustment
from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.fitting import fit_calibrator
from levsgl.protocol.request import NoulQuestion, ScoreQuestion
from tests.support.observations import (
    build_observations,
    compute_probabilities,
    simulate_observations,
)


def simulate_nouls(task_count):
    """Return observations of a model whose logit for yes is 1.5 too low."""
    return [
        replace(observation, question=NoulQuestion(type="noul", instructions=f"{seed}"))
        for seed in range(task_count)
        for observation in simulate_observations(200, seed, 1, [-1.5, 0], 2, f"task {seed}")
    ]


def build_score(level_count, instructions=None):
    return ScoreQuestion(type="score", instructions=instructions, criteria=["x"] * level_count)


def test_noul_bias_is_recovered_from_several_tasks():
    calibrator = fit_calibrator(simulate_nouls(3), Calibrator(), per_question=False)
    question = NoulQuestion(type="noul", instructions="unseen")
    assert compute_probabilities(calibrator, question, [-1.5, 0])[0] == pytest.approx(0.5, abs=0.06)


def test_noul_bias_is_never_fitted_on_one_noul_task():
    choices = [x for task in "ab" for x in simulate_observations(50, 0, task=task)]
    calibrator = fit_calibrator(simulate_nouls(1) + choices, Calibrator(), per_question=False)
    assert calibrator.general["noul"].adjustment is None


def test_smoothing_restores_a_middle_level_that_the_model_skips():
    generator, observations = np.random.default_rng(0), []
    for task in "abc":
        labels = generator.integers(3, size=60)
        predictions = np.where(labels == 1, generator.choice([0, 2], 60), labels)
        rows = build_observations(8 * np.eye(3)[predictions] - [0, 20, 0], labels, task)
        observations += [replace(row, question=build_score(3, task)) for row in rows]
    calibrator = fit_calibrator(observations, Calibrator(), per_question=False)
    probabilities = compute_probabilities(calibrator, build_score(3), [8, -20, 0])
    assert probabilities == pytest.approx([2 / 3, 1 / 3, 0], abs=0.1)
    # Two levels have no neighbours to smooth over, so they keep the plain temperature.
    plain_logit = 8 / calibrator.general["score"].get_temperature(2)
    assert compute_probabilities(calibrator, build_score(2), [8, 0])[1] == pytest.approx(
        1 / (1 + np.exp(plain_logit))
    )


def test_smoothed_probabilities_are_a_distribution_and_symmetric():
    generator = random.Random(0)
    for _ in range(200):
        adjustment = Adjustment(temperature=1, bandwidth=generator.uniform(0.01, 1))
        logprobs = [generator.gauss(0, 20) for _ in range(generator.randint(3, 10))]
        probabilities = adjustment.compute_probabilities(logprobs)
        assert min(probabilities) >= 0
        assert sum(probabilities) == pytest.approx(1)
        assert adjustment.compute_probabilities(logprobs[::-1]) == pytest.approx(
            probabilities[::-1]
        )
