import math

import pytest

from tests.support.data import QUESTIONS, STATE
from tests.support.http import build_request_body, parse_error, parse_result
from tests.support.models import ReferenceModel
from tests.support.servers import post_request

TEAM, MOOD = QUESTIONS["team"], QUESTIONS["mood"]
OPTIONS = [{"name": name, "description": text} for name, text in TEAM["criteria"].items()]
BODY = {
    "input": STATE,
    "questions": [
        {"id": "team", "type": "choice", "question": TEAM["instructions"], "options": OPTIONS},
        {
            "id": "mood",
            "type": "score",
            "question": MOOD["instructions"],
            "levels": MOOD["criteria"],
        },
        {"id": "q", "type": "yes_no", "question": "Is it urgent?"},
    ],
}


def test_decisions_equal_the_system_one_answers(url, tiny_decider, tiny_model_directory):
    answers = post_request(url, BODY, path="/v1/decisions").json()["answers"]
    expected = parse_result(post_request(url, build_request_body(questions=QUESTIONS))).answers
    assert answers["team"]["probabilities"] == pytest.approx(
        expected["team"].probabilities, abs=1e-4
    )
    assert answers["team"]["choice"] == expected["team"].choice
    assert answers["mood"]["score"] == pytest.approx(expected["mood"].score, abs=1e-4)
    [branch] = tiny_decider.respond(build_request_body()).trace.branches
    assert answers["q"]["probabilities"]["yes"] == pytest.approx(branch.raw[0], abs=1e-4)
    logprobs = ReferenceModel(tiny_model_directory()).compute_logprobs(
        [*branch.prefix, *branch.suffix]
    )
    tokenizer = tiny_decider.prompt_builder.chat_template.prompt_tokenizer
    label_mass = sum(math.exp(logprobs[-1, tokenizer.encode(code)[0]]) for code in branch.codes)
    assert answers["q"]["label_mass"] == pytest.approx(label_mass, rel=1e-3)


@pytest.mark.parametrize(
    "fields",
    [
        {"images": ["picture.png"]},
        {"prompt_format_version": 1},
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"questions": BODY["questions"] * 2},
    ],
)
def test_decisions_refuse_what_they_would_ignore(url, fields):
    response = post_request(url, BODY | fields, path="/v1/decisions")
    assert parse_error(response) == (400, "api_usage_error")
