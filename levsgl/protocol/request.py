"""The one request model, which validates Python, command-line and HTTP input alike."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self

import typesafe_sdk
from pydantic import BaseModel, ConfigDict, Field, StrictStr, ValidationError, model_validator

from levsgl.errors import (
    RequestError,
    SchemaError,
)
from levsgl.protocol.guarantee_keys import GUARANTEE_KEYS, check_top_level_keys, find_guarantee_key
from levsgl.protocol.json_conversion import convert_to_json
from levsgl.protocol.request_checks import check_no_images, check_request_size

Content = StrictStr | dict[str, Any] | list[Any]
Effort = Literal["low", "high", "auto"]
QuestionType = Literal["noul", "choice", "score"]
QUESTION_TYPES: tuple[QuestionType, ...] = ("noul", "choice", "score")
Rate = Annotated[float, Field(gt=0, lt=1, strict=True)]


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


State = str | Mapping[str, Any] | Sequence[Any] | BaseModel | _Dataclass
QuestionInput = typesafe_sdk.Question | Mapping[str, Any] | BaseModel
Questions = Mapping[str, QuestionInput]


class _Question(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    instructions: Content | None = None
    x_max_error: Rate | None = Field(
        default=None, description="Ask for `x_abstain` at this error rate."
    )
    x_coverage: Rate | None = Field(default=None, description="Ask for `x_set` at this coverage.")
    x_per_option: bool = Field(
        default=False, strict=True, description="Make each guarantee hold for every true option."
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_unknown_extensions(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        unknown_keys = [key for key in data if key.startswith("x_") and key not in GUARANTEE_KEYS]
        for key in unknown_keys:
            if guarantee_key := find_guarantee_key(key):
                raise ValueError(f"unknown key {key!r}; did you mean {guarantee_key!r}?")
        return {key: data[key] for key in data.keys() - unknown_keys} if unknown_keys else data

    @model_validator(mode="after")
    def _require_guarantee_for_per_option(self) -> Self:
        if self.x_per_option and not (self.x_max_error or self.x_coverage):
            raise ValueError("x_per_option requires x_max_error or x_coverage")
        return self

    def wire(self) -> dict[str, Any]:
        """Return the question as JSON data, without the fields that have their default value."""
        return self.model_dump(exclude_defaults=True)

    def remove_guarantees(self) -> Self:
        """Return a copy with `x_max_error`, `x_coverage` and `x_per_option` unset."""
        return self.model_copy(
            update={"x_max_error": None, "x_coverage": None, "x_per_option": False}
        )

    def dump_content(self) -> dict[str, Any]:
        """Return `instructions`, `type` and `criteria`: the fields that determine the prompt."""
        return self.model_dump(include={"type", "instructions", "criteria"})

    def fingerprint(self) -> str:
        """Return a hash of `type`, `instructions` and `criteria`, including the option order."""
        return hash_question_content(self.dump_content())


def hash_question_content(content: Mapping[str, Any]) -> str:
    """Return the fingerprint of the question whose `dump_content()` is `content`."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:24]


class Outcomes(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    true: Content | None = None
    false: Content | None = None


class NoulQuestion(_Question):
    type: Literal["noul"]
    criteria: Outcomes = Outcomes()

    @model_validator(mode="before")
    @classmethod
    def _replace_null_criteria(cls, data: object) -> object:
        if isinstance(data, dict) and data.get("criteria", ...) is None:
            return {**data, "criteria": {}}
        return data

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if not (self.instructions or self.criteria.true or self.criteria.false):
            raise ValueError("a noul needs instructions or a described outcome")
        return self

    @property
    def options(self) -> dict[str, Content | None]:
        return {"true": self.criteria.true, "false": self.criteria.false}


class ChoiceQuestion(_Question):
    type: Literal["choice"]
    criteria: dict[str, Content | None] = Field(min_length=1)

    @property
    def options(self) -> dict[str, Content | None]:
        return self.criteria


class ScoreQuestion(_Question):
    type: Literal["score"]
    criteria: list[Content] = Field(min_length=1)

    @property
    def options(self) -> dict[str, Content | None]:
        return {str(level): text for level, text in enumerate(self.criteria)}


Question = NoulQuestion | ChoiceQuestion | ScoreQuestion


class QuestionSet(BaseModel):
    questions: dict[str, Annotated[Question, Field(discriminator="type")]] = Field(
        min_length=1, fail_fast=True
    )


class StateBody(BaseModel):
    state: Content


class Request(QuestionSet, StateBody):
    """A System One request. Unknown top-level fields are ignored, except guarantee keys."""

    model: StrictStr | None = None
    x_effort: Effort = "high"
    x_orders: Literal[1, 2] = Field(default=1, description="Option orders to average over.")

    @model_validator(mode="before")
    @classmethod
    def _reject_top_level_guarantees(cls, data: object) -> object:
        if isinstance(data, dict):
            check_top_level_keys(data)
        return data


def parse_body[Model: BaseModel](schema: type[Model], data: object) -> Model:
    """Return `data` validated as `schema`. Size limits are checked first, as they are cheaper."""
    if isinstance(data, Mapping):
        if isinstance(questions := data.get("questions"), Mapping):
            questions = {
                k: dict(q) if isinstance(q, BaseModel) else q for k, q in questions.items()
            }
            data = {**data, "questions": questions}
        check_request_size(data)
    check_no_images(data := convert_to_json(data))
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        # The input is omitted because it can be megabytes of the caller's private text.
        validation_errors = error.errors(
            include_url=False, include_context=False, include_input=False
        )
        raise SchemaError(
            [dict(validation_error) for validation_error in validation_errors[:20]]
        ) from None


def parse_request_questions(body: Mapping[str, Any]) -> dict[str, Question]:
    """Return `body["questions"]`. A guarantee key beside them raises `RequestError`."""
    try:
        check_top_level_keys(body)
    except ValueError as error:
        raise RequestError(str(error)) from None
    return parse_questions(body.get("questions"))


def parse_questions(questions: object) -> dict[str, Question]:
    return parse_body(QuestionSet, {"questions": questions}).questions


def parse_state(state: object) -> Content:
    return parse_body(StateBody, {"state": state}).state
