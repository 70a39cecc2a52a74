"""Typed answers, built from probabilities by the wire protocol's formulas."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

import orjson
import typesafe_sdk
from pydantic import BaseModel, Field, PrivateAttr, ValidationError

from levsgl.errors import SchemaError
from levsgl.protocol.layer_output import LayerOutputs
from levsgl.protocol.request import Question
from levsgl.protocol.trace import Trace
from levsgl.utils.fields import create_optional_field

if TYPE_CHECKING:
    import pandas


type CalibrationKind = Literal["labels", "general", "none"]
"""A fit on this very question, a temperature for its type, or nothing."""


class _ExtensionFields(BaseModel):
    x_abstain: bool | None = create_optional_field()
    """Whether the highest probability is below the certified threshold."""
    x_set: list[bool | int | str] | None = create_optional_field()
    """The conformal prediction set, in descending order of probability."""
    x_per_option: bool | None = create_optional_field()
    """True if `x_abstain` and `x_set` hold for each true option separately."""
    x_calibration: CalibrationKind | None = create_optional_field()
    """What calibrated the probabilities. None in another server's answer."""
    x_effort: Literal["low", "high"] | None = create_optional_field()
    """The exit that answered. Set only for effort "auto"."""
    x_fallback: str | None = create_optional_field()
    """The model of the server that answered, because this one abstained."""


class NoulAnswer(_ExtensionFields, typesafe_sdk.NoulAnswer):
    pass


class ChoiceAnswer(_ExtensionFields, typesafe_sdk.ChoiceAnswer):
    pass


class ScoreAnswer(_ExtensionFields, typesafe_sdk.ScoreAnswer):
    pass


Answer = NoulAnswer | ChoiceAnswer | ScoreAnswer
type Label = bool | int | str


class Usage(typesafe_sdk.Usage):
    x_computed_tokens: int | None = create_optional_field()
    """The count of tokens that the engine computed. The other input tokens were cached."""


@dataclass(slots=True)
class _LocalDetails:
    """Values that are not serialized, and are ignored when results are compared."""

    layer_outputs: dict[str, LayerOutputs] = field(default_factory=dict, compare=False)
    engine_seconds: float = field(default=0.0, compare=False)
    trace: Trace = field(default_factory=Trace, compare=False)


class Result(typesafe_sdk.SystemOneResponse):
    """The answers to one request. It also serves typesafe-sdk as a `response_model=`."""

    # Redeclared, because the SDK's field types would drop our extra fields when dumped.
    answers: dict[str, Annotated[Answer, Field(discriminator="type")]] = Field(  # type: ignore[assignment]
        default_factory=dict
    )
    usage: Usage
    x_calibrated: bool = False
    """Whether every answer's `x_calibration` is "labels"."""
    x_profile_id: str | None = create_optional_field()
    """A short hash of the calibration profile in force, or None if there is none."""

    _local_details: _LocalDetails = PrivateAttr(default_factory=_LocalDetails)

    @property
    def trace(self) -> Trace:
        """The recorded select batches and branches. Empty for a result received over HTTP."""
        return self._local_details.trace

    def get_layer_outputs(self, name: str) -> LayerOutputs:
        """Return question `name`'s uncalibrated outputs, averaged over the option orders.

        Logprobs are in `question.options` order. A result received over HTTP has no outputs.
        """
        return self._local_details.layer_outputs.get(name, {})

    def get_engine_seconds(self) -> float:
        """Return the time spent waiting for the engine, or 0 for a result received over HTTP."""
        return self._local_details.engine_seconds

    def set_local_details(
        self, layer_outputs: dict[str, LayerOutputs], engine_seconds: float, trace: Trace
    ) -> None:
        """Attach the values that the wire format omits. `layer_outputs` is keyed by question."""
        self._local_details = _LocalDetails(layer_outputs, engine_seconds, trace)

    def replace_answers(self, answers: Mapping[str, Answer]) -> "Result":
        """Return a copy in which `answers` replace those of the same names."""
        if not answers:
            return self
        answers = {**self.answers, **answers}
        result = Result(
            model=self.model,
            answers=answers,
            usage=self.usage,
            x_calibrated=all(answer.x_calibration == "labels" for answer in answers.values()),
            x_profile_id=self.x_profile_id,
        )
        result._local_details = self._local_details
        return result

    @cached_property
    def probabilities(self) -> dict[str, dict[str, float]]:
        """Each question's distribution over its option names, whatever its type."""
        return {name: _get_option_probabilities(answer) for name, answer in self.answers.items()}

    def get_distribution(self, name: str, question: Question) -> list[float]:
        """Return question `name`'s probabilities in option order, normalized to sum to 1."""
        return get_distribution(self.answers[name], question)

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a DataFrame with one row per option: question, type, option and probability."""
        import pandas

        rows = [
            (name, self.answers[name].type, option, probability)
            for name, options in self.probabilities.items()
            for option, probability in options.items()
        ]
        return pandas.DataFrame(rows, columns=["question", "type", "option", "probability"])

    def _repr_html_(self) -> str:
        from levsgl.display.html import render_result_html

        return render_result_html(self)


def get_option_labels(question: Question) -> list[Label]:
    """Return `question`'s options as the values that task files and `x_set` use."""
    if question.type == "noul":
        return [True, False]
    return list(question.criteria if question.type == "choice" else range(len(question.criteria)))


def get_distribution(answer: Answer, question: Question) -> list[float]:
    """Return the probabilities of `answer` in option order, normalized to sum to 1."""
    option_probabilities = _get_option_probabilities(answer)
    probabilities = [option_probabilities.get(option, 0.0) for option in question.options]
    total = sum(probabilities)
    return [x / total if total else 1 / len(probabilities) for x in probabilities]


def _get_option_probabilities(answer: Answer) -> dict[str, float]:
    if answer.type == "noul":
        return {"true": answer.noul, "false": 1 - answer.noul}
    return {str(option): probability for option, probability in answer.probabilities.items()}


def compute_choice_confidence(probabilities: Sequence[float]) -> float:
    option_count = len(probabilities)
    return (
        1.0
        if option_count == 1
        else min(1.0, max(0.0, (option_count * max(probabilities) - 1) / (option_count - 1)))
    )


def compute_score_confidence(probabilities: Sequence[float]) -> float:
    option_count = len(probabilities)
    if option_count == 1:
        return 1.0
    mode = probabilities.index(max(probabilities))
    mean_deviation = sum(
        probability * abs(level - mode) for level, probability in enumerate(probabilities)
    )
    return max(0.0, 1 - mean_deviation / (option_count * option_count // 4 / option_count))


def build_answer(
    question: Question, probabilities: Sequence[float], **guarantee_fields: Any
) -> Answer:
    """Return the typed answer for `probabilities`, which are in `question.options` order."""
    if question.type == "noul":
        return NoulAnswer(noul=probabilities[0], **guarantee_fields)
    if question.type == "choice":
        option_probabilities = dict(zip(question.criteria, probabilities, strict=True))
        return ChoiceAnswer(
            choice=max(option_probabilities, key=option_probabilities.__getitem__),
            confidence=compute_choice_confidence(probabilities),
            probabilities=option_probabilities,
            **guarantee_fields,
        )
    expected_level = math.fsum(
        level * probability for level, probability in enumerate(probabilities)
    )
    return ScoreAnswer(
        score=min(expected_level, len(probabilities) - 1.0),
        confidence=compute_score_confidence(probabilities),
        legend=dict(enumerate(question.criteria)),
        probabilities=dict(enumerate(probabilities)),
        **guarantee_fields,
    )


def convert_to_response_model(result: Result, schema: type[BaseModel] | None) -> BaseModel:
    """Return `result` validated as `schema`, as typesafe-sdk's `response_model=` does."""
    if schema is None or schema is Result:
        return result
    response_fields = result.model_dump(mode="json")
    if issubclass(schema, typesafe_sdk.SystemOneResponse):
        extra_field_names = set(schema.model_fields) - set(Result.model_fields)
        response_fields |= {
            name: answer
            for name, answer in response_fields["answers"].items()
            if name in extra_field_names
        }
    try:
        return schema.model_validate_json(orjson.dumps(response_fields))
    except ValidationError as error:
        raise SchemaError([dict(validation_error) for validation_error in error.errors()]) from None
