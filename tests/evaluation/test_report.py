import json
from dataclasses import replace

import numpy as np
import pytest

import levsgl
from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.fitting import cross_validate_calibrator, fit_calibrator
from levsgl.evaluation.calibration_result import CalibrationResult
from levsgl.evaluation.fitted_forms import unify_question_forms
from levsgl.evaluation.metrics import get_correctness
from levsgl.evaluation.report import Report
from levsgl.models.identity import ModelIdentity
from levsgl.protocol.request import parse_questions
from tests.support.data import COLOUR_QUESTION, generate_colour_rows, write_json_lines
from tests.support.observations import build_observations, simulate_observations

VARIANT = COLOUR_QUESTION | {
    "instructions": "Which colour? ",
    "criteria": {"blue": None, "red": None},
}


def build_calibration_result(observations, certify):
    calibrator = fit_calibrator(observations, Calibrator(), certify=certify)
    profile = levsgl.Profile(
        identity=ModelIdentity(model="m", format="f"), calibrations=[calibrator]
    )
    held_out = cross_validate_calibrator(observations, Calibrator(), certify=certify)
    return CalibrationResult(profile, Report("m", observations), Report("m", held_out))


def read_items(path, question, count=20, seed=0):
    rows = [row | {"questions": {"colour": question}} for row in generate_colour_rows(count, seed)]
    return levsgl.read_tasks(write_json_lines(path, rows))


def test_model_written_labels_are_reported_as_agreement():
    observations = [replace(o, is_model_labelled=True) for o in simulate_observations(30, 0)]
    report = Report("m", observations)
    outputs = [
        json.dumps(report.to_dict()),
        repr(report),
        report._repr_html_(),
        str(list(report.to_pandas())),
        report.compare(report).format_summary(),
        str(build_calibration_result(observations, 0).format_rows()),
    ]
    for output in outputs:
        assert "agreement" in output
        assert "accuracy" not in output


def test_accuracy_counts_only_labels_by_people():
    human_labelled = simulate_observations(30, 0)
    model_labelled = [replace(o, is_model_labelled=True) for o in simulate_observations(90, 1)]
    report = Report("m", human_labelled + model_labelled)
    assert list(report.tasks) == ["task", "task (model-labelled)"]
    assert report.macro["accuracy"] == get_correctness(human_labelled).mean()
    assert report.format_rows()[0][2:4] == ["accuracy", "agreement"]


def test_calibration_output_shows_a_rare_option_that_is_always_missed():
    labels = (np.arange(400) % 30 == 0).astype(int)
    logprobs = np.random.default_rng(0).normal([3, 0, -3], 0.3, (400, 3))
    result = build_calibration_result(build_observations(logprobs, labels), 0.5)
    overall, common, rare, unlabelled, per_option, notice, constant = result.notes()
    assert "every answer is" in constant
    print(*result.notes(), sep="\n")
    assert "under 10% error, answers 100%" in overall
    assert "0% error, 100% covered" in common
    assert "100% error, 0% covered" in rare
    assert "'c': 0 held out" in unlabelled
    assert "under 20% error, cannot certify" in per_option
    assert "no label for 'c'" in notice
    evidence = next(iter(result.profile.calibrations[0].questions.values())).evidence
    _, count, accuracy, *_ = result.format_rows()[1]
    assert count == str(evidence.label_count)
    assert accuracy.endswith(f"→ {1 - np.mean(evidence.is_error):.3f}")


def test_calibration_output_names_a_question_with_too_few_labels():
    few_labels = [replace(o, name="rare") for o in simulate_observations(5, 1, task="other")]
    error_rates, notice = build_calibration_result(
        simulate_observations(30, 0) + few_labels, 0
    ).notes()
    assert error_rates.startswith("q, held-out error by true option: 'a' ")
    assert "no guarantee, for 1 question(s) named rare" in notice


def test_evaluation_counts_fitted_rows_and_asks_a_variant_in_its_fitted_form(
    tiny_decider, tmp_path
):
    path = tmp_path / "task.jsonl"
    profile = levsgl.calibrate(tiny_decider, read_items(path, COLOUR_QUESTION)).profile
    decider = tiny_decider.with_profile(profile)
    expected = levsgl.evaluate(decider, read_items(path, COLOUR_QUESTION, 25))
    report = levsgl.evaluate(decider, read_items(path, VARIANT, 25), probes=True)
    assert report.macro == pytest.approx(expected.macro, abs=1e-3)
    assert report.probes["order"].shift == 0
    assert "fitted on 20 of these 25 labels" in report.notes()[-1]
    assert levsgl.evaluate(decider, read_items(path, COLOUR_QUESTION, 5, seed=1)).notes() == []


def test_forms_of_an_unfitted_question_are_unified(tmp_path):
    items = read_items(tmp_path / "task.jsonl", COLOUR_QUESTION)
    padded = parse_questions({"colour": VARIANT | {"criteria": {"blue ": None, " red": None}}})
    variants = [
        replace(i, questions=padded, targets={"colour": i.targets["colour"][::-1]}) for i in items
    ]
    assert unify_question_forms(items + variants, Calibrator()) == items * 2
