import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.conformal import Evidence
from levsgl.calibration.fitting import fit_calibrator
from levsgl.calibration.question_calibration import QuestionCalibration
from tests.support.observations import read_recorded_observations


def test_nested_evidence_round_trips_with_version_1_keys():
    evidence = {"thresholds": [0.0], "top": [0.6, 0.9], "wrong": [True, False], "truth": [0.4, 0.9]}
    calibration_fields = {
        "name": "q",
        "labels": 2,
        "temperature": 1.0,
        "bias": [0.0, 0.0],
        "evidence": evidence,
    }
    calibration = QuestionCalibration.model_validate(calibration_fields)
    assert calibration.evidence.true_label_probabilities == (0.4, 0.9)
    assert json.loads(calibration.model_dump_json())["evidence"] == evidence


@pytest.mark.parametrize(("max_error", "expected"), [(0.5, 0.0), (0.1, 0.8), (0.05, None)])
def test_threshold_is_lowest_candidate_that_passes_binomial_test(max_error, expected):
    # Above 0.8, the p-value of 0 errors in 30 is 0.9^30 = 0.042, and the level is 0.1 / 2.
    evidence = Evidence(
        thresholds=(0.0, 0.8),
        top_probabilities=(0.6,) * 10 + (0.9,) * 30,
        is_error=(True,) * 10 + (False,) * 30,
        true_label_probabilities=(0.4,) * 10 + (0.9,) * 30,
    )
    assert evidence.find_threshold(max_error) == expected


@pytest.mark.parametrize(
    ("dataset_name", "max_error"),
    [("llama-3.1-8b-instruct-sciq", 0.05), ("gpt-4o-boolq-closed-book", 0.15)],
)
def test_guarantees_hold_over_200_resamples(dataset_name, max_error):
    population = read_recorded_observations(dataset_name)
    logprobs = np.array([observation.logprobs for observation in population])
    labels = np.array([observation.true_label for observation in population])
    violation_count, certified_count, coverages = 0, 0, []
    for seed in range(200):
        indices = np.random.default_rng(seed).integers(len(population), size=600)
        sample = [
            replace(population[index], group=f"{seed} {i}") for i, index in enumerate(indices)
        ]
        [calibration] = fit_calibrator(sample, Calibrator(), certify=0.7).questions.values()
        probabilities = softmax(logprobs / calibration.temperature + calibration.bias, axis=1)
        is_correct = probabilities.argmax(1) == labels
        if (threshold := calibration.evidence.find_threshold(max_error)) is not None:
            certified_count += 1
            is_answered = probabilities.max(1) >= threshold - 1e-12
            violation_count += 1 - is_correct[is_answered].mean() > max_error
        true_label_probabilities = probabilities[np.arange(len(labels)), labels]
        is_in_set = true_label_probabilities >= calibration.evidence.get_set_threshold(0.95) - 1e-12
        coverages.append((is_correct | is_in_set).mean())
    print(
        f"{dataset_name}: certified {certified_count}, violated {violation_count}, "
        f"coverage {np.mean(coverages):.4f}"
    )
    assert certified_count >= 50
    assert violation_count <= 20
    assert np.mean(coverages) >= 0.95 - 2 * np.std(coverages) / np.sqrt(200)
