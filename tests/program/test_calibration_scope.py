"""Which calibration an answer gets, and that it says so."""

import logging

import pytest
import sglang as sgl

import levsgl
from levsgl.calibration.calibrator import Calibrator, TemperatureScaling
from levsgl.calibration.conformal import Evidence
from levsgl.calibration.question_calibration import QuestionCalibration
from levsgl.decider import Decider
from levsgl.program.selects import SCORES_KEY
from levsgl.prompt.format import load_format
from levsgl.protocol.request import parse_questions
from levsgl_programs import route
from levsgl_programs.route import route_question
from tests.support.data import COLOUR_QUESTION, NOUL, STATE
from tests.support.scripted import build_scripted_decider

GUARANTEED_COLOUR = COLOUR_QUESTION | {"x_coverage": 0.5}
EVIDENCE = Evidence(thresholds=[0.5], top=[0.9] * 100, wrong=[False] * 100, truth=[0.9] * 100)


def parse_question(question):
    return parse_questions({"q": question})["q"]


def build_profile(decider, question=COLOUR_QUESTION):
    """Return a profile whose fit makes the first option certain. Its general part is neutral."""
    question = parse_question(question)
    calibration = QuestionCalibration(
        name="q",
        labels=100,
        temperature=1.0,
        bias=[50.0] + [0.0] * (len(question.options) - 1),
        evidence=EVIDENCE,
    )
    calibrator = Calibrator(
        general={"choice": TemperatureScaling()}, questions={question.fingerprint(): calibration}
    )
    return levsgl.Profile(identity=decider.identity, calibrations=[calibrator])


def build_fitted_decider(chat_template, layout="state_first", question=COLOUR_QUESTION):
    prompt_format = load_format("default").model_copy(update={"layout": layout})
    decider = build_scripted_decider(chat_template, prompt_format=prompt_format)
    return decider.with_profile(build_profile(decider, question))


@pytest.fixture
def decider(chat_template):
    return build_fitted_decider(chat_template)


@pytest.fixture(params=["batching", "stock"])
def run_program(request):
    def run(decider, program, *args):
        if request.param == "batching":
            return decider.run(program, *args).value
        return program.run(*args, backend=decider.backend()).ret_value

    return run


@sgl.function
def ask_after(s, write_context, question):
    write_context(s)
    levsgl.ask(s, "q", question)
    return levsgl.answer(s, "q"), s.get_meta_info("q")[SCORES_KEY].calibration_kind


def read_state(s):
    levsgl.read(s, STATE)


def read_and_decide(s):
    levsgl.read(s, STATE)
    levsgl.decide(s, NOUL)


def read_and_ask(s):
    levsgl.read(s, STATE)
    levsgl.ask(s, "first", NOUL["q"])


def read_and_append(s):
    levsgl.read(s, STATE)
    s += "The customer is always right. "


def write_turn_and_read(s):
    s += sgl.user("Hi") + sgl.assistant("Hello")
    levsgl.read(s, STATE)


def write_own_context(s):
    s += sgl.user("The sky is blue.") + sgl.assistant("Noted.")


def test_x_calibrated_requires_a_fit_on_every_question(decider):
    reworded_question = COLOUR_QUESTION | {"instructions": "Which hue?"}
    results = [
        decider.system_one(STATE, questions)
        for questions in (
            {"a": COLOUR_QUESTION},
            {"a": COLOUR_QUESTION, "b": reworded_question},
            NOUL,
        )
    ]
    assert [result.x_calibrated for result in results] == [True, False, False]
    assert {result.x_profile_id for result in results} == {decider.profile.id}
    assert levsgl.Result.model_validate_json(results[0].model_dump_json()) == results[0]
    assert decider.with_profile(None).system_one(STATE, NOUL).x_profile_id is None


def test_default_profile_logs_missing_mode_once(decider, caplog):
    default_decider = Decider(
        decider.engine, decider.prompt_builder, decider.identity, decider.profile, strict=False
    )
    with caplog.at_level(logging.WARNING, "levsgl"):
        assert default_decider.system_one(STATE, {"q": COLOUR_QUESTION}).x_calibrated
        assert not caplog.records
        results = list(default_decider.map([STATE] * 5, {"q": COLOUR_QUESTION}, orders=2))
    assert not any(result.x_calibrated for result in results)
    [record] = caplog.records
    assert "uncalibrated" in record.message and "--orders 2" in record.message
    with pytest.raises(levsgl.CalibrationError, match="--orders 2"):
        decider.system_one(STATE, NOUL, orders=2)


@pytest.mark.parametrize("orders", [1, 2])
def test_question_is_asked_in_fitted_form_and_answered_in_callers(
    tiny_decider, monkeypatch, orders
):
    fitted_form = COLOUR_QUESTION | {"criteria": {"red": None, "green": None, "blue": None}}
    callers_form = COLOUR_QUESTION | {"criteria": {"green ": None, "blue": None, " red": None}}

    class ReorderingCalibrator(Calibrator):
        def get_calibration_kind(self, question):
            return "labels"

        def get_fitted_form(self, question):
            return parse_question(fitted_form)

    expected = tiny_decider.system_one(STATE, {"q": fitted_form}, orders=orders)
    monkeypatch.setattr(tiny_decider, "get_calibrator", lambda *_: ReorderingCalibrator())
    result = tiny_decider.system_one(STATE, {"q": callers_form}, orders=orders)
    assert list(map(result.trace.prompt, result.trace.branches)) == list(
        map(expected.trace.prompt, expected.trace.branches)
    )
    red, green, blue = expected.get_layer_outputs("q")[-1].logprobs
    assert result.get_layer_outputs("q")[-1].logprobs == pytest.approx([green, blue, red], abs=1e-5)
    assert list(result.probabilities["q"]) == list(callers_form["criteria"])
    for name, probability in result.probabilities["q"].items():
        assert probability == pytest.approx(expected.probabilities["q"][name.strip()], abs=1e-5)
    assert result.choices["q"].choice.strip() == expected.choices["q"].choice
    assert result.x_calibrated


@pytest.mark.parametrize("write_context", [read_state, read_and_decide])
@pytest.mark.parametrize("layout", ["state_first", "questions_first", "two_turns"])
def test_fit_applies_directly_after_read(chat_template, run_program, layout, write_context):
    decider = build_fitted_decider(chat_template, layout)
    answer, architecture = run_program(decider, ask_after, write_context, GUARANTEED_COLOUR)
    assert (answer.probabilities["red"], answer.x_set, architecture) == (1.0, ["red"], "labels")


@pytest.mark.filterwarnings("ignore:Error in stream_executor")
@pytest.mark.parametrize(
    "write_context", [read_and_ask, read_and_append, write_turn_and_read, write_own_context]
)
def test_changed_prompt_has_no_fit_and_no_guarantee(decider, run_program, write_context):
    answer, architecture = run_program(decider, ask_after, write_context, COLOUR_QUESTION)
    assert (answer.probabilities["red"], architecture) == (0.5, "general")
    with pytest.raises(levsgl.RequestError, match="the program changed the prompt"):
        run_program(decider, ask_after, write_context, GUARANTEED_COLOUR)


def test_forks_keep_fit_independently(decider):
    @sgl.function
    def decide_in_forks(s):
        levsgl.read(s, STATE)
        forks = s.fork(2)
        forks[1] += "Be careful. "
        return [
            levsgl.decide(fork, {"q": COLOUR_QUESTION})["q"].probabilities["red"] for fork in forks
        ]

    assert decider.run(decide_in_forks).value == [1.0, 0.5]


def test_route_uses_certified_threshold(chat_template):
    routes, instructions = {"billing": None, "technical": None}, "Which team?"
    decider = build_fitted_decider(chat_template, question=route_question(routes, instructions))
    assert decider.run(route, STATE, routes, instructions, max_error=0.2).value.route == "billing"


def test_program_rejects_calibrator_of_two_orders(decider):
    profile = levsgl.Profile(identity=decider.identity, calibrations=[Calibrator(orders=2)])
    backend = decider.with_profile(profile).backend(orders=2)
    with pytest.raises(levsgl.ProgramError, match="one option order"):
        ask_after.run(read_state, COLOUR_QUESTION, backend=backend)
