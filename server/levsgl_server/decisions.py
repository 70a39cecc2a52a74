"""Translates SGLang's `/v1/decisions` to System One, and the answers back."""

import math
from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from levsgl.errors import RequestError, UnsupportedError
from levsgl.protocol.layer_output import FINAL_LAYER
from levsgl.protocol.request import Content
from levsgl.protocol.request_checks import MAX_OPTIONS, MAX_QUESTIONS
from levsgl.protocol.response import Result

_DEFAULT_MODEL_NAME = "default"
_NEUTRAL_TEMPLATE_KEYWORDS: tuple[dict[str, bool], ...] = ({}, {"enable_thinking": False})


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid")


class DecisionOption(_StrictModel):
    name: str
    description: Content | None = None


class _DecisionQuestion(_StrictModel):
    id: str = Field(min_length=1)
    question: Content


class ChoiceDecision(_DecisionQuestion):
    type: Literal["choice"]
    options: list[DecisionOption] = Field(min_length=1, max_length=MAX_OPTIONS, fail_fast=True)


class ScoreDecision(_DecisionQuestion):
    type: Literal["score"]
    levels: list[Content] = Field(min_length=1, fail_fast=True)


class YesNoDecision(_DecisionQuestion):
    type: Literal["yes_no"]
    yes: Content | None = None
    no: Content | None = None


type _Decision = Annotated[
    ChoiceDecision | ScoreDecision | YesNoDecision, Field(discriminator="type")
]


class DecisionsRequest(_StrictModel):
    input: Content
    questions: list[_Decision] = Field(min_length=1, max_length=MAX_QUESTIONS, fail_fast=True)
    model: str = _DEFAULT_MODEL_NAME
    images: list[Any] = Field(default=[], max_length=0)
    temperature: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    chat_template_kwargs: dict[str, Any] = {}
    prompt_format_version: int | None = None
    return_prompt_token_ids: bool = False


def get_prompt_format_version(format_name: str) -> int:
    """Return SGLang's version of its own wording, or 0 for any other."""
    return int(format_name == "sglang")


def convert_request(request: DecisionsRequest, format_version: int) -> dict[str, Any]:
    """Return the System One body of `request`."""
    if request.prompt_format_version not in (None, format_version):
        raise UnsupportedError(
            f"prompt_format_version is {format_version} here; --format sglang serves version 1"
        )
    if (
        request.return_prompt_token_ids
        or request.chat_template_kwargs not in _NEUTRAL_TEMPLATE_KEYWORDS
    ):
        raise UnsupportedError("return_prompt_token_ids and chat_template_kwargs are not supported")
    _check_distinct("question id", [question.id for question in request.questions])
    return {
        "model": None if request.model == _DEFAULT_MODEL_NAME else request.model,
        "state": request.input,
        "questions": {question.id: _convert_question(question) for question in request.questions},
    }


def _convert_question(question: _Decision) -> dict[str, Any]:
    criteria: object
    if question.type == "choice":
        _check_distinct("option name", [option.name for option in question.options])
        criteria = {option.name: option.description for option in question.options}
    elif question.type == "score":
        criteria = question.levels
    else:
        criteria = {"true": question.yes, "false": question.no}
    question_type = "noul" if question.type == "yes_no" else question.type
    return {"type": question_type, "instructions": question.question, "criteria": criteria}


def _check_distinct(description: str, names: list[str]) -> None:
    [(name, count)] = Counter(names).most_common(1)
    if count > 1:
        raise RequestError(f"the {description} {name[:80]!r} is repeated")


def convert_result(
    request: DecisionsRequest, result: Result, format_version: int
) -> dict[str, Any]:
    token_count = result.usage.input_tokens
    return {
        "object": "decisions",
        "model": result.model,
        "prompt_format_version": format_version,
        "answers": {
            q.id: _convert_answer(q, result, request.temperature) for q in request.questions
        },
        "usage": {
            "prompt_tokens": token_count,
            "total_tokens": token_count,
            "completion_tokens": 0,
        },
        "x_profile_id": result.x_profile_id,
    }


def _convert_answer(question: _Decision, result: Result, temperature: float) -> dict[str, Any]:
    answer, probabilities = result.answers[question.id], result.probabilities[question.id]
    fields = answer.model_dump(include={"x_abstain", "x_calibration", "x_fallback"})
    if temperature != 1:
        top_probability = max(probabilities.values())
        weights = {k: (p / top_probability) ** (1 / temperature) for k, p in probabilities.items()}
        total_weight = sum(weights.values())
        probabilities = {option: weight / total_weight for option, weight in weights.items()}
        fields["x_calibration"] = "none"
    if answer.type == "noul":
        probabilities = {"yes": probabilities["true"], "no": probabilities["false"]}
    elif answer.type == "choice":
        fields["choice"] = answer.choice
    else:
        fields["score"] = math.fsum(int(level) * p for level, p in probabilities.items())
    logprobs = result.get_layer_outputs(question.id)[FINAL_LAYER].logprobs
    label_mass = math.fsum(map(math.exp, logprobs))
    return {
        "type": question.type,
        "probabilities": probabilities,
        "label_mass": label_mass,
    } | fields
