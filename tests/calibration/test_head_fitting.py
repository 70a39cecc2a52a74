from dataclasses import replace

import numpy as np
import pytest

from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.evidence import is_held_out
from levsgl.calibration.exit_fitting import select_exit_depth
from levsgl.calibration.fitting import apply_calibrator, fit_calibrator
from levsgl.calibration.linear_head import LinearHead
from levsgl.evaluation.metrics import compute_ece, compute_log_losses, get_correctness
from levsgl.protocol.layer_output import FINAL_LAYER, LayerOutput
from levsgl.protocol.request import ScoreQuestion
from tests.support.observations import simulate_observations

HIDDEN_SIZE = 48


def simulate_layers(row_count, seed, signals, option_count=3):
    """A layer's hidden state is noise plus its entry of `signals` times the label's direction."""
    generator = np.random.default_rng(seed)
    directions = np.eye(option_count, HIDDEN_SIZE)
    return [
        replace(
            observation,
            group=f"{seed} {observation.group}",
            outputs={
                layer: LayerOutput(
                    observation.logprobs,
                    np.float16(
                        signal * directions[observation.true_label]
                        + generator.normal(20, 1, HIDDEN_SIZE)
                    ),
                )
                for layer, signal in signals.items()
            },
        )
        for observation in simulate_observations(row_count, seed, 3.0, option_count=option_count)
    ]


def get_fit(calibrator):
    [fit] = calibrator.questions.values()
    return fit


def test_head_adds_accuracy_stays_calibrated_and_survives_json():
    train, test = (simulate_layers(n, s, {FINAL_LAYER: 2.5}) for n, s in ((200, 0), (2000, 1)))
    calibrator = fit_calibrator(train, Calibrator())
    baseline = fit_calibrator([replace(o, outputs={}) for o in train], Calibrator())
    predictions = apply_calibrator(
        Calibrator.model_validate_json(calibrator.model_dump_json()), test
    )
    assert predictions == apply_calibrator(calibrator, test)
    baseline_accuracy = get_correctness(apply_calibrator(baseline, test)).mean()
    assert get_correctness(predictions).mean() > baseline_accuracy + 0.15
    assert compute_ece(predictions) < 0.04


@pytest.mark.parametrize("row_count", [30, 200])
def test_uninformative_hidden_states_rarely_get_a_head(row_count):
    fits = [
        get_fit(fit_calibrator(simulate_layers(row_count, seed, {FINAL_LAYER: 0}), Calibrator()))
        for seed in range(12)
    ]
    assert sum(fit.has_head for fit in fits) <= 2


def test_copied_rows_do_not_make_noise_look_informative():
    rows = simulate_layers(60, 0, {FINAL_LAYER: 0})
    assert not get_fit(fit_calibrator(rows * 3, Calibrator())).has_head


def test_score_head_uses_the_order_of_its_levels():
    def simulate_levels(row_count, seed):
        rows = simulate_layers(row_count, seed, {FINAL_LAYER: 0}, 7)
        for row in rows:
            row.hidden_state[:12] += 0.6 * row.true_label
        return rows

    score = ScoreQuestion(type="score", criteria=list("abcdefg"))
    losses = []
    for changes in ({}, {"question": score}):
        train, test = ([replace(o, **changes) for o in simulate_levels(n, n)] for n in (100, 1000))
        predictions = apply_calibrator(fit_calibrator(train, Calibrator()), test)
        losses.append(compute_log_losses(predictions).mean())
    assert losses[1] < losses[0] - 0.15


def test_head_does_not_suppress_an_option_without_labels():
    rows = simulate_layers(300, 0, {FINAL_LAYER: 3})
    calibrator = fit_calibrator([row for row in rows if row.true_label], Calibrator())
    assert get_fit(calibrator).head
    probabilities = get_fit(calibrator).compute_probabilities([0, -9, -9], rows[0].hidden_state)
    assert probabilities[0] > 0.6


def test_held_out_rows_change_neither_the_head_nor_the_exit():
    rows = simulate_layers(300, 0, {FINAL_LAYER: 3, 2: 2})
    edited_rows = [replace(o, target=o.target[::-1]) if is_held_out(o, 0.5) else o for o in rows]
    first, second = (
        get_fit(fit_calibrator(x, Calibrator(effort="auto", exit_depth=2), certify=0.5))
        for x in (rows, edited_rows)
    )
    assert first.head and (first.head, first.early_exit) == (second.head, second.early_exit)
    assert first.evidence.thresholds == second.evidence.thresholds
    assert sum(first.evidence.is_error) < sum(second.evidence.is_error)


def test_exit_depth_is_the_shallowest_that_has_the_signal():
    rows = simulate_layers(200, 0, {FINAL_LAYER: 3, 2: 0.5, 4: 4, 6: 4})
    assert select_exit_depth([rows], {2: 0.25, 4: 0.5, 6: 0.75}) == 4


def test_auto_policy_exits_early_within_its_accuracy_budget_and_its_guarantee():
    signals = {FINAL_LAYER: 3, 2: 2}
    train, test = simulate_layers(1000, 0, signals), simulate_layers(3000, 1, signals)
    calibrator = fit_calibrator(train, Calibrator(effort="auto", exit_depth=2), certify=0.5)
    predictions = apply_calibrator(calibrator, test)
    full_predictions = apply_calibrator(fit_calibrator(train, Calibrator(), certify=0.5), test)
    assert 0.4 < np.mean([o.layer == 2 for o in predictions]) < 0.95
    assert get_correctness(predictions).mean() > get_correctness(full_predictions).mean() - 0.02
    threshold = get_fit(calibrator).evidence.find_threshold(0.05)
    answers = [o for o in predictions if max(o.probabilities) >= threshold]
    assert len(answers) > 1000 and get_correctness(answers).mean() > 0.95


@pytest.mark.parametrize("weights", ["", "not base64", "AAAA", "AADAfwAAwH8="])
def test_corrupt_head_weights_are_rejected(weights):
    with pytest.raises(ValueError, match="validation error"):
        LinearHead(logprob_weight=1, bias=[0, 0], weights=weights)
