"""Seeded simulations: labels are drawn from a finite population, whose exact rates are known."""

import numpy as np
import pytest
from scipy.special import softmax

from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.evidence import build_evidence, is_held_out
from levsgl.calibration.fitting import fit_calibrator
from levsgl.calibration.question_calibration import QuestionCalibration
from tests.support.observations import draw_observations

POPULATION_SIZE = 20_000
MAX_ERROR, COVERAGE = 0.1, 0.9


def build_population(architecture):
    """Return the logits, the label and the frequency of each state."""
    generator = np.random.default_rng(0)
    positive_rate = 0.1 if architecture.startswith("imbalanced") else 0.5
    separation = 9.0 if architecture == "imbalanced-separable" else 3.0
    labels = (generator.random(POPULATION_SIZE) >= positive_rate).astype(int)
    margins = generator.normal(np.where(labels, -separation, separation), (2 * separation) ** 0.5)
    margins += np.log(positive_rate / (1 - positive_rate))
    frequencies = np.full(POPULATION_SIZE, 1 / POPULATION_SIZE)
    recurring_count = {"recurring": 1, "recurring-many": 15}.get(architecture, 0)
    if recurring_count:  # Misclassified states that are 15% of the rows.
        margins[:recurring_count] = np.where(labels[:recurring_count], 1.5, -1.5)
        frequencies *= 0.85
        frequencies[:recurring_count] += 0.15 / recurring_count
    return np.column_stack([margins, 0 * margins]), labels, frequencies


def certify_without_fit(observations):
    """Return the evidence for the identity calibration, which is quicker than a fit."""
    training_set = [o for o in observations if not is_held_out(o, 0.5)]
    evidence = build_evidence(training_set, observations, 0.5)
    return QuestionCalibration(name="q", labels=0, temperature=1, bias=[0, 0], evidence=evidence)


def measure_rates(calibration, population, option_indices):
    """Return the worst error rate, or None if it is not certified, and each coverage."""
    logits, labels, frequencies = population
    probabilities = softmax(logits / calibration.temperature + calibration.bias, axis=1)
    is_correct = probabilities.argmax(1) == labels
    true_label_probabilities = probabilities[np.arange(len(labels)), labels]
    threshold = calibration.evidence.find_threshold(MAX_ERROR, option_indices)
    error_rates, coverages = [], []
    for index in option_indices:
        weights = frequencies * (index is None or labels == index)
        if threshold is not None:
            is_answered = probabilities.max(1) >= threshold
            error_rates.append(np.average(~is_correct, weights=weights * is_answered))
        set_threshold = calibration.evidence.get_set_threshold(COVERAGE, index)
        is_covered = is_correct | (true_label_probabilities >= set_threshold)
        coverages.append(np.average(is_covered, weights=weights))
    return max(error_rates, default=None), coverages


def assert_rates_hold(name, rates, min_certified_fraction):
    error_rates = np.array([error_rate for error_rate, _ in rates if error_rate is not None])
    coverages = np.array([coverages for _, coverages in rates])
    violation_count = (error_rates > MAX_ERROR).sum()
    print(
        f"{name}: certified {len(error_rates)} of {len(rates)}, violated {violation_count}, "
        f"coverage {coverages.mean(0).round(3)}"
    )
    assert len(error_rates) >= min_certified_fraction * len(rates)
    assert violation_count <= 0.1 * len(rates)
    assert (coverages.mean(0) >= COVERAGE - 2 * coverages.std(0) / np.sqrt(len(rates))).all()


@pytest.mark.parametrize(
    "architecture", ["unique", "recurring", "recurring-many", "sorted", "imbalanced"]
)
def test_guarantees_hold_for_rows(architecture):
    population, rates = build_population(architecture), []
    for seed in range(100):
        observations = draw_observations(*population, observation_count=500, seed=seed)
        if architecture == "sorted":
            observations.sort(key=lambda o: (o.true_label, o.probabilities))
        rates.append(measure_rates(certify_without_fit(observations), population, [None]))
    assert_rates_hold(architecture, rates, 0.5)


@pytest.mark.parametrize(
    ("architecture", "min_certified_fraction"), [("imbalanced", 0.0), ("imbalanced-separable", 0.2)]
)
def test_per_option_guarantees_hold_for_a_rare_option(architecture, min_certified_fraction):
    population, rates = build_population(architecture), []
    for seed in range(50):
        calibration = certify_without_fit(
            draw_observations(*population, observation_count=2000, seed=seed)
        )
        rates.append(measure_rates(calibration, population, [0, 1]))
    assert_rates_hold(architecture, rates, min_certified_fraction)


@pytest.mark.parametrize("architecture", ["unique", "recurring"])
def test_guarantees_hold_after_a_refit_on_more_rows(architecture):
    population, rates = build_population(architecture), []
    for seed in range(20):
        observations = draw_observations(*population, observation_count=500, seed=seed)
        first_fit = fit_calibrator(observations[:200], Calibrator(), certify=0.5)
        [calibration] = fit_calibrator(observations, first_fit, certify=0.5).questions.values()
        rates.append(measure_rates(calibration, population, [None]))
    assert_rates_hold(f"refit, {architecture}", rates, 0.5)
