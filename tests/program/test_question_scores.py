import math

import pytest
import sglang as sgl

import levsgl
from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.question_calibration import QuestionCalibration
from levsgl.program.primitives import score_questions
from levsgl.protocol.request import parse_questions
from levsgl.utils.numeric import softmax
from tests.support.data import COLOUR_QUESTION, QUESTIONS, STATE

PARSED_QUESTIONS = parse_questions({"colour": COLOUR_QUESTION})


@pytest.fixture
def set_colour_bias(tiny_decider, monkeypatch):
    def set_bias(bias):
        calibration = QuestionCalibration(name="colour", labels=100, temperature=2.0, bias=bias)
        calibrator = Calibrator(questions={PARSED_QUESTIONS["colour"].fingerprint(): calibration})
        monkeypatch.setattr(tiny_decider, "get_calibrator", lambda *_: calibrator)

    return set_bias


def test_two_orders_are_calibrated_once_after_averaging(tiny_decider, set_colour_bias, monkeypatch):
    set_colour_bias([1.0, 0.0])
    calibrated_inputs, calibrate = [], QuestionCalibration.compute_probabilities

    def record_calibration(calibration, logprobs, hidden_state):
        calibrated_inputs.append(logprobs)
        return calibrate(calibration, logprobs, hidden_state)

    monkeypatch.setattr(QuestionCalibration, "compute_probabilities", record_calibration)
    result = tiny_decider.system_one(STATE, PARSED_QUESTIONS, orders=2)
    original_branch, reversed_branch = result.trace.branches
    assert original_branch.logprobs != pytest.approx(reversed_branch.logprobs)
    mean_logprobs = [
        math.fsum(pair) / 2
        for pair in zip(original_branch.logprobs, reversed_branch.logprobs, strict=True)
    ]
    expected = softmax([mean_logprobs[0] / 2 + 1, mean_logprobs[1] / 2])
    assert calibrated_inputs == [mean_logprobs]
    assert result.get_layer_outputs("colour")[-1].logprobs == mean_logprobs
    assert list(result.probabilities["colour"].values()) == expected
    assert original_branch.calibrated == reversed_branch.calibrated == expected


@pytest.mark.parametrize(("bias", "expected"), [([50.0, 0.0], "red"), ([0.0, 50.0], "blue")])
def test_ask_writes_calibrated_choice_to_conversation(
    tiny_decider, set_colour_bias, bias, expected
):
    @sgl.function
    def ask_colour(s):
        levsgl.read(s, STATE)
        levsgl.ask(s, "colour", COLOUR_QUESTION)
        return levsgl.answer(s, "colour").choice, s["colour"]

    set_colour_bias(bias)
    assert tiny_decider.run(ask_colour).value == (expected, f" {expected.title()}")


def test_stock_interpreter_averages_two_orders_like_batching_executor(tiny_decider):
    result = tiny_decider.system_one(STATE, QUESTIONS, orders=2)
    state = score_questions.run(
        STATE, parse_questions(QUESTIONS), 2, backend=tiny_decider.backend(orders=2)
    )
    for name in QUESTIONS:
        expected = pytest.approx(result.get_layer_outputs(name)[-1].logprobs, abs=1e-4)
        assert state.ret_value[name].logprobs == expected
