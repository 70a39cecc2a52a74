import asyncio
import enum
import itertools
import pickle
import subprocess
import sys
from typing import Annotated, Literal

import pandas
import pydantic
import pytest
import typesafe_sdk

import levsgl
from levsgl import Choice, Noul, Score
from levsgl.protocol.response import compute_choice_confidence, compute_score_confidence
from tests.support.data import (
    COLOUR_QUESTION,
    NOUL,
    QUESTIONS,
    STATE,
    assert_close,
    generate_prose,
    read_shared_rows,
)
from tests.support.scripted import build_scripted_decider

OPTION_WEIGHTS = {"billing": 6, "technical": 3, "yes": 3, "neutral": 2, "angry": 7}


@pytest.fixture
def decider(chat_template):
    return build_scripted_decider(chat_template, lambda _, option: OPTION_WEIGHTS.get(option, 1))


def test_system_one_answers_match_protocol_formulas(decider):
    result = decider.system_one(STATE, QUESTIONS)
    team, mood_answer = result.choices["team"], result.scores["mood"]
    assert list(result.answers) == list(QUESTIONS)
    assert isinstance(team, typesafe_sdk.ChoiceAnswer)
    assert (team.choice, team.confidence) == ("billing", pytest.approx(0.4))
    assert result.nouls["refund"].noul == pytest.approx(0.75)
    assert (mood_answer.score, mood_answer.confidence) == pytest.approx((1.6, 0.4))
    assert mood_answer.legend == {0: "Happy", 1: "Neutral", 2: "Angry"}
    assert (result.usage.output_tokens, result.x_calibrated) == (0, False)
    assert levsgl.Result.model_validate_json(result.model_dump_json()).answers == result.answers
    assert pickle.loads(pickle.dumps(result)).answers == result.answers
    assert len(result.to_pandas()) == 8


def test_confidence_formulas_match_recorded_answers():
    answers = [
        answer
        for recorded_exchange in read_shared_rows("wire/recorded.jsonl")
        for answer in recorded_exchange["response"].get("answers", {}).values()
        if "confidence" in answer
    ]
    assert len(answers) > 10
    for answer in answers:
        formula = (
            compute_choice_confidence if answer["type"] == "choice" else compute_score_confidence
        )
        probabilities = [probability for _, probability in sorted(answer["probabilities"].items())]
        assert formula(probabilities) == pytest.approx(answer["confidence"], abs=0.0151)


def test_system_one_sdk_questions_and_dicts_produce_equal_prompts(decider):
    sdk_questions = {
        "team": Choice(
            instructions=QUESTIONS["team"]["instructions"], criteria=QUESTIONS["team"]["criteria"]
        ),
        "refund": Noul(instructions=QUESTIONS["refund"]["instructions"]),
        "mood": Score(
            instructions=QUESTIONS["mood"]["instructions"], criteria=("Happy", "Neutral", "Angry")
        ),
    }
    assert decider.system_one(STATE, sdk_questions) == decider.system_one(STATE, QUESTIONS)
    assert decider.engine.batches[0] == decider.engine.batches[1]


def test_system_one_single_option_has_probability_one(decider):
    result = decider.system_one(
        STATE, {"c": Choice(criteria={"a": None}), "s": Score(criteria=["x"])}
    )
    assert result.probabilities == {"c": {"a": 1.0}, "s": {"0": 1.0}}
    assert result.choices["c"].confidence == result.scores["s"].confidence == 1


def build_nested_list(depth):
    return [build_nested_list(depth - 1)] if depth else "x"


@pytest.mark.parametrize(
    ("state", "questions", "expected_message"),
    [
        ("x", {}, "questions: Dictionary should have at least 1"),
        ("x", None, "questions"),
        (42, NOUL, "state"),
        (b"x", NOUL, "type bytes"),
        (build_nested_list(70), NOUL, "deeper than 64"),
        ("x", {"": NOUL["q"]}, "id is empty"),
        ("x", {"q": Noul()}, "needs instructions"),
        ("x", {"q": {"type": "yesno"}}, "unknown type 'yesno'"),
        ("x", {"q": {"type": "noul", "instructions": "?", "critera": {}}}, "critera"),
        (
            "x",
            {"q": Choice(criteria=dict.fromkeys(map(str, range(256))))},
            "256 options; the limit is 255",
        ),
        ("x", {"q": Score(criteria=["x"] * 11)}, "11 levels"),
        ("x", {"q": typesafe_sdk.Box(instructions="dog")}, "not supported"),
        ([typesafe_sdk.Image(b"\x89PNG\r\n\x1a\n" + bytes(40))], NOUL, "not supported"),
        ("x", dict.fromkeys(map(str, range(4097)), NOUL["q"]), "4,097 questions"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) > 1 else "",
)
def test_invalid_request_raises_before_engine_call(decider, state, questions, expected_message):
    with pytest.raises(levsgl.RequestError, match=expected_message) as error_info:
        decider.system_one(state, questions)
    assert "\n" not in str(error_info.value)
    assert not decider.engine.batches


def test_system_one_accepts_sdk_keyword_arguments(decider):
    class Triage(typesafe_sdk.SystemOneResponse):
        team: typesafe_sdk.ChoiceAnswer

    result = decider.system_one(
        STATE, QUESTIONS, model="jev-1.13.0", timeout=5, response_model=Triage
    )
    assert result.team.choice == "billing"
    with pytest.raises(levsgl.RequestError, match="Unknown model"):
        decider.system_one(STATE, NOUL, model="gpt")
    with pytest.raises(levsgl.UnsupportedError, match="needs an early exit"):
        decider.system_one(STATE, NOUL, effort="low")


def test_system_one_inside_event_loop_matches_async_call(tiny_decider):
    async def call_sync_and_async():
        return tiny_decider.system_one(STATE, QUESTIONS), await tiny_decider.asystem_one(
            STATE, QUESTIONS
        )

    assert_close(*asyncio.run(call_sync_and_async()))


def test_system_one_two_orders_is_order_invariant_and_asks_scores_once(small_decider):
    reversed_question = COLOUR_QUESTION | {"criteria": {"blue": None, "red": None}}
    result = small_decider.system_one(
        STATE, {"a": COLOUR_QUESTION, "b": reversed_question, "mood": QUESTIONS["mood"]}, orders=2
    )
    assert result.probabilities["a"] == pytest.approx(result.probabilities["b"], abs=1e-4)
    assert [branch.name for branch in result.trace.branches] == ["a", "a", "b", "b", "mood"]


def test_map_preserves_order_and_reads_states_lazily(tiny_decider):
    states = pandas.Series([generate_prose(5 + i % 40, i) for i in range(80)])
    for state, result in zip(states, tiny_decider.map(states, QUESTIONS), strict=True):
        assert_close(result, tiny_decider.system_one(state, QUESTIONS))
    counter = itertools.count()
    unbounded_results = tiny_decider.map((str(i) for i in counter), NOUL, concurrency=4)
    assert len(list(itertools.islice(unbounded_results, 10))) == 10
    assert next(counter) <= 18
    unbounded_results.close()
    with pytest.raises(levsgl.RequestError, match="one column"):
        tiny_decider.map(pandas.DataFrame({"a": ["x"]}), NOUL)


def test_judge_returns_model_instance_with_probabilities(decider):
    class Team(enum.Enum):
        TECHNICAL = "technical"
        BILLING = "billing"

    class Ticket(pydantic.BaseModel):
        refund: bool = pydantic.Field(description="Is a refund requested?", alias="Refund")
        team: Team
        tone: Literal["calm", "angry"]
        level: Annotated[int, levsgl.Rubric("Happy", "Neutral", "Angry")]
        mean: Annotated[float, levsgl.Rubric("Happy", "Neutral", "Angry")]

    judge_result = asyncio.run(decider.ajudge(STATE, Ticket))
    assert dict(judge_result.value) == {
        "refund": True,
        "team": Team.BILLING,
        "tone": "angry",
        "level": 2,
        "mean": pytest.approx(1.6),
    }
    assert judge_result.probabilities["team"][Team.BILLING] == pytest.approx(2 / 3)
    assert "Is a refund requested?" in judge_result.result.trace.prompt(
        judge_result.result.trace.branches[0]
    )
    with pytest.raises(levsgl.RequestError, match="'name' cannot be judged"):
        decider.judge(STATE, pydantic.create_model("Free", name=str))


def test_import_defers_large_dependencies_until_first_use():
    code = (
        "import sys, levsgl, levsgl.cli.main, levsgl_server.sglang_plugin.entry_point\n"
        "assert not {'torch', 'sglang', 'pydantic', 'numpy'} & set(sys.modules)\n"
        "levsgl.load, levsgl.connect, levsgl.Choice\n"
        "assert 'torch' not in sys.modules\n"
        "[getattr(levsgl, name) for name in levsgl.__all__]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_closing_view_leaves_engine_open(tiny_decider):
    for view in (tiny_decider.with_profile(None), tiny_decider.partitioned("a")):
        with view:
            expected = view.system_one(STATE, NOUL)
        assert_close(asyncio.run(tiny_decider.asystem_one(STATE, NOUL)), expected)
    tiny_decider.close()
    with pytest.raises(levsgl.StoppedError):
        view.system_one(STATE, NOUL)


@pytest.mark.parametrize("calibration", ["", True, 0])
def test_invalid_calibration_source_raises(decider, tiny_model_directory, calibration):
    with pytest.raises(levsgl.CalibrationError, match="name a profile"):
        levsgl.load(tiny_model_directory(), calibration=calibration)
    with pytest.raises(levsgl.CalibrationError, match="Profile or None"):
        decider.with_profile(calibration)


@pytest.mark.parametrize("name", ["model", "revision", "prompt_format"])
def test_load_rejects_empty_string(tiny_model_directory, name):
    with pytest.raises(levsgl.ModelError, match=f"{name} is an empty string"):
        levsgl.load(**{"model": tiny_model_directory(), name: ""})
