from dataclasses import replace

import numpy as np
import pytest

import levsgl
from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.fitting import apply_calibrator, cross_validate_calibrator, fit_calibrator
from levsgl.calibration.profile_update import update_calibrator
from levsgl.evaluation.metrics import (
    compute_ece,
    compute_log_losses,
    estimate_ece_noise_floor,
    get_correctness,
)
from tests.support.observations import (
    build_observations,
    read_recorded_observations,
    simulate_observations,
)

RECORDED_DATASETS = [
    "gpt-4o-boolq-closed-book",
    "gpt-4o-sciq",
    "llama-3.1-8b-instruct-boolq-closed-book",
    "llama-3.1-70b-instruct-sciq",
    "llama-13b-mmlu",
]


def fit_and_apply_calibrator(training_set, test_set):
    return apply_calibrator(fit_calibrator(training_set, Calibrator()), test_set)


def test_general_fit_recovers_temperature_for_unseen_option_count():
    training_set = []
    for option_count in (2, 4, 8):
        training_set += simulate_observations(
            300, option_count, 3.0, option_count=option_count, task=str(option_count)
        )
    calibrator = fit_calibrator(training_set, Calibrator(), per_question=False)
    assert calibrator.general["choice"].get_temperature(6) == pytest.approx(3, rel=0.15)
    assert calibrator.questions == {}


def test_per_question_fit_removes_option_bias():
    bias = np.array([2.0, 0, 0, -2.0])
    test_set = simulate_observations(3000, 1, 2.0, bias)
    predictions = fit_and_apply_calibrator(simulate_observations(200, 0, 2.0, bias), test_set)
    optimal_loss = compute_log_losses(simulate_observations(3000, 1)).mean()
    assert compute_log_losses(predictions).mean() < optimal_loss + 0.03
    assert get_correctness(predictions).mean() > get_correctness(test_set).mean() + 0.1


def test_per_question_fit_preserves_prior_general_temperature():
    prior_calibrator = Calibrator.model_validate({"general": {"choice": {"temperature": 2.5}}})
    training_set = [
        *simulate_observations(12, 0, 0.1, task="a"),
        *simulate_observations(12, 1, 0.1, task="b"),
    ]
    assert fit_calibrator(training_set, prior_calibrator).general == prior_calibrator.general


@pytest.mark.parametrize(("temperature", "max_loss_delta"), [(1.0, 0.03), (3.0, -0.3)])
def test_fit_on_30_labels_bounds_log_loss_change(temperature, max_loss_delta):
    test_set = simulate_observations(1000, 99, temperature)
    losses = [
        compute_log_losses(
            fit_and_apply_calibrator(simulate_observations(30, seed, temperature), test_set)
        )
        for seed in range(20)
    ]
    assert np.mean(losses) - compute_log_losses(test_set).mean() < max_loss_delta


@pytest.mark.parametrize(
    ("state_count", "certify", "message"),
    [(9, 0.0, "9 labelled states are too few"), (50, 1.0, "less than 1; got 1.0")],
)
def test_fit_with_invalid_input_raises(state_count, certify, message):
    with pytest.raises(levsgl.CalibrationError, match=message):
        fit_calibrator(simulate_observations(state_count, 0), Calibrator(), certify=certify)


def test_cross_validated_prediction_is_independent_of_its_label():
    generator = np.random.default_rng(0)
    original_set = build_observations(
        generator.normal(size=(60, 16)), generator.integers(16, size=60)
    )
    relabelled_set = [
        replace(original_set[0], target=original_set[0].target[::-1]),
        *original_set[1:],
    ]
    expected = cross_validate_calibrator(original_set, Calibrator())[0]
    actual = cross_validate_calibrator(relabelled_set, Calibrator())[0]
    assert actual.probabilities == expected.probabilities


@pytest.mark.parametrize("dataset_name", RECORDED_DATASETS)
def test_fit_on_200_recorded_labels_reduces_ece_to_noise_floor(dataset_name):
    dataset, excess_eces, accuracy_deltas = read_recorded_observations(dataset_name), [], []
    for seed in range(10):
        sample = [dataset[i] for i in np.random.default_rng(seed).permutation(len(dataset))]
        test_set = sample[200:700]
        predictions = fit_and_apply_calibrator(sample[:200], test_set)
        excess_eces.append(compute_ece(predictions) - estimate_ece_noise_floor(predictions))
        accuracy_deltas.append((get_correctness(predictions) - get_correctness(test_set)).mean())
    excess_ece, accuracy_delta = np.mean(excess_eces), np.mean(accuracy_deltas)
    print(f"{dataset_name}: excess ECE {excess_ece:.3f}, accuracy {accuracy_delta:+.3f}")
    assert excess_ece < 0.02
    assert accuracy_delta > -0.005


def test_two_rarely_labelled_questions_add_no_general_temperature():
    observations = [
        observation
        for option_count in (2, 3)
        for observation in simulate_observations(
            6, option_count, 3.0, option_count=option_count, task=str(option_count)
        )
    ]
    assert fit_calibrator(observations, Calibrator()) == Calibrator()


def test_fit_on_model_labels_is_replaced_by_fewer_human_labels():
    observations = simulate_observations(90, 0, 3.0)
    model_labelled = [replace(observation, is_model_labelled=True) for observation in observations]
    stored = fit_calibrator(model_labelled, Calibrator())
    stored = Calibrator.model_validate_json(stored.model_dump_json())
    fitted = fit_calibrator(observations[:30], Calibrator())
    update = update_calibrator(stored, fitted, observations[:30], per_question=True, replace=False)
    assert update.calibrator == fitted
    update = update_calibrator(fitted, stored, model_labelled, per_question=True, replace=False)
    assert update.calibrator == fitted
