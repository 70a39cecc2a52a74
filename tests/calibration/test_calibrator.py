import json
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest

import levsgl
from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.evidence import is_held_out
from levsgl.calibration.fitting import apply_calibrator, cross_validate_calibrator, fit_calibrator
from levsgl.calibration.profile import Profile
from levsgl.models.identity import ModelIdentity
from levsgl.protocol.request import parse_questions
from tests.support.observations import (
    build_observations,
    compute_probabilities,
    simulate_observations,
)

OBSERVATIONS = simulate_observations(300, 0, 2.0, np.array([2.0, 0, -2.0]), option_count=3)
QUESTION = OBSERVATIONS[0].question


def edit_question(**fields):
    return parse_questions({"q": QUESTION.wire() | fields})["q"]


def fit_question(observations, certify=0.5):
    [calibration] = fit_calibrator(observations, Calibrator(), certify=certify).questions.values()
    return calibration


def convert_to_version_1(calibrator):
    data = calibrator.model_dump()
    for fit in data["questions"].values():
        del fit["question"], fit["state_hashes"], fit["evidence"]["true_labels"]
    return Calibrator.model_validate(data)


@pytest.fixture(scope="module")
def calibrator():
    return fit_calibrator(OBSERVATIONS, Calibrator(), certify=0.5)


def test_file_concatenated_with_itself_gives_the_same_fit():
    observations = OBSERVATIONS + [OBSERVATIONS[0]] * 50
    assert fit_question(observations * 2) == fit_question(observations)
    assert fit_question(OBSERVATIONS * 2) == fit_question(OBSERVATIONS)


def test_copying_the_correct_rows_certifies_no_more(calibrator):
    copies = [o for o in apply_calibrator(calibrator, OBSERVATIONS) if o.is_correct]
    original, copied = (fit_question(OBSERVATIONS + rows).evidence for rows in ([], copies * 3))
    assert original.find_threshold(0.5) is not None
    for rate in np.arange(0.05, 0.55, 0.05):
        thresholds = [
            np.inf if (threshold := evidence.find_threshold(rate)) is None else threshold
            for evidence in (original, copied)
        ]
        assert thresholds[1] >= thresholds[0]
        assert copied.get_set_threshold(1 - rate) <= original.get_set_threshold(1 - rate)


@pytest.mark.parametrize("held_out", [True, False])
def test_recurring_state_has_its_fraction_of_the_evidence(held_out):
    state = next(o for o in OBSERVATIONS if is_held_out(o, 0.5) == held_out)
    rows = fit_question([*OBSERVATIONS[:256], *[state] * 44]).evidence.rows
    recurring_weight = sum(row.weight for row in rows if row.is_recurring)
    assert recurring_weight / sum(row.weight for row in rows) == pytest.approx(0.15)


def test_model_written_labels_back_no_guarantee():
    model_labelled = [
        replace(o, group=f"model {o.group}", is_model_labelled=True)
        for o in simulate_observations(300, 1, option_count=3)
    ]
    with pytest.raises(levsgl.CalibrationError, match="a model wrote all 300 labels"):
        fit_question(model_labelled)
    assert fit_question(OBSERVATIONS + model_labelled) == fit_question(OBSERVATIONS)


def test_general_fit_on_held_out_labels_does_not_reach_a_certified_fit(calibrator):
    prior = fit_calibrator(OBSERVATIONS, Calibrator(), per_question=False)
    assert fit_calibrator(OBSERVATIONS, prior, certify=0.5).questions == calibrator.questions


def test_certified_predictions_come_from_the_saved_fit(calibrator):
    expected = apply_calibrator(calibrator, [o for o in OBSERVATIONS if is_held_out(o, 0.5)])
    assert cross_validate_calibrator(OBSERVATIONS, Calibrator(), certify=0.5) == expected


def test_labels_change_no_other_question():
    other_observations = simulate_observations(40, 1, 0.2, task="other")
    alone = fit_calibrator(OBSERVATIONS, Calibrator())
    together = fit_calibrator(OBSERVATIONS + other_observations, Calibrator())
    assert alone.general == together.general == {}
    assert together.questions[QUESTION.fingerprint()] == alone.questions[QUESTION.fingerprint()]


def test_distinct_question_per_state_fits_a_general_temperature():
    varied_observations = [
        replace(o, question=edit_question(instructions=o.group)) for o in OBSERVATIONS[:40]
    ]
    assert (
        fit_calibrator(varied_observations, Calibrator()).get_calibration_kind(QUESTION)
        == "general"
    )


@pytest.mark.parametrize("labelled_option_count", [1, 2])
def test_option_without_labels_is_not_suppressed(labelled_option_count):
    labels = np.arange(40) % labelled_option_count
    logprobs = np.log([[0.6, 0.1, 0.3], [0.45, 0.3, 0.25]])[labels]
    calibration = fit_question(build_observations(logprobs, labels), certify=0)
    assert calibration.unlabelled_indices == tuple(range(labelled_option_count, 3))
    for probabilities in ([0.23, 0.2, 0.57], [0.5, 0.2, 0.3]):
        actual = calibration.compute_probabilities(np.log(probabilities))
        assert (actual[2], sum(actual)) == pytest.approx((probabilities[2], 1))


@pytest.mark.parametrize("is_version_1", [False, True])
def test_variant_is_answered_as_its_fitted_form(calibrator, is_version_1):
    calibrator = convert_to_version_1(calibrator) if is_version_1 else calibrator
    guarantees = {"x_coverage": 0.9, "x_max_error": 0.7, "x_per_option": not is_version_1}
    variant = edit_question(instructions=" task\n", criteria=dict.fromkeys("bca"), **guarantees)
    form = calibrator.get_fitted_form(variant)
    assert form.wire() == edit_question(**guarantees).wire()
    assert list(form.options) == ["a", "b", "c"]
    for a, b, c in (o.logprobs for o in OBSERVATIONS[:30]):
        expected = calibrator.build_answer(form, compute_probabilities(calibrator, form, [a, b, c]))
        probabilities = compute_probabilities(calibrator, variant, [b, c, a])
        assert calibrator.build_answer(variant, probabilities) == expected
    assert expected.x_calibration == "labels"
    assert calibrator.get_calibration_kind(edit_question(instructions="ta sk")) == "none"


def test_reordered_score_is_another_question():
    score = {"type": "score", "criteria": ["low", "medium", "high"]}
    questions = parse_questions({"a": score, "b": score | {"criteria": ["high", "medium", "low"]}})
    observations = [replace(o, question=questions["a"]) for o in OBSERVATIONS[:20]]
    assert fit_calibrator(observations, Calibrator()).get_calibration_kind(questions["b"]) == "none"


def test_copy_does_not_reuse_the_index_of_forms(calibrator):
    variant = edit_question(instructions="task ")
    assert pickle.loads(pickle.dumps(calibrator)).get_calibration_kind(variant) == "labels"
    assert calibrator.get_calibration_kind(variant) == "labels"
    other = calibrator.model_copy(
        update={"questions": {"0": fit_question(simulate_observations(40, 0))}}
    )
    assert other.get_calibration_kind(variant) == "none"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"x_coverage": 0.9999}, r"a coverage of 0.9999: it takes about [\d,]+ more labels"),
        ({"x_coverage": 0.99, "x_per_option": True}, r"option '.' has \d+ held-out labels"),
        ({"x_max_error": 0.001}, "cannot certify an error under 0.001"),
    ],
)
def test_uncertified_guarantee_is_refused(calibrator, fields, message):
    with pytest.raises(levsgl.RequestError, match=message):
        calibrator.check_guarantees("q", edit_question(**fields))


def test_estimated_label_count_is_enough_to_certify():
    def fit_without_errors(count):
        labels = np.arange(count) % 3
        observations = build_observations(np.eye(3)[labels] * 4, labels)
        return fit_calibrator(observations, Calibrator(), certify=0.5)

    question = edit_question(x_max_error=0.02)
    with pytest.raises(levsgl.RequestError) as error:
        fit_without_errors(100).check_guarantees("q", question)
    total_count = 100 + int(re.search(r"about (\d+) more labels", str(error.value))[1])
    fit_without_errors(int(total_count * 1.25)).check_guarantees("q", question)
    with pytest.raises(levsgl.RequestError):
        fit_without_errors(int(total_count * 0.7)).check_guarantees("q", question)


def test_version_1_fit_refuses_per_option_and_reports_a_short_bias(calibrator):
    data = convert_to_version_1(calibrator).model_dump()
    with pytest.raises(levsgl.RequestError, match="--certify again"):
        Calibrator(**data).check_guarantees("q", edit_question(x_coverage=0.8, x_per_option=True))
    data["questions"][QUESTION.fingerprint()]["bias"].pop()
    with pytest.raises(levsgl.CalibrationError, match="has 2 values for 3 options"):
        compute_probabilities(Calibrator(**data), QUESTION, [0.0] * 3)


@pytest.mark.parametrize("key", ["bias", "top", "wrong", "truth", "true_labels"])
def test_profile_round_trips_and_rejects_a_short_list(key, tmp_path):
    calibrator = fit_calibrator(OBSERVATIONS[:60] + OBSERVATIONS[:5], Calibrator(), certify=0.5)
    profile = Profile(identity=ModelIdentity(model="m", format="f"), calibrations=[calibrator])
    profile.save(path := tmp_path / "profile.json")
    assert Profile.load(path) == profile
    data = json.loads(path.read_text())
    [fit] = data["calibrations"][0]["questions"].values()
    (fit | fit["evidence"])[key].pop()
    path.write_text(json.dumps(data))
    with pytest.raises(levsgl.LevsglError, match=r"^.* has \d+ values.*$"):
        Profile.load(path)
