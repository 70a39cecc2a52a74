"""The calibration layer: a pure function from label logprobs to probabilities and guarantees."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from levsgl.calibration.adjustment import Adjustment
from levsgl.calibration.question_calibration import QuestionCalibration
from levsgl.calibration.question_forms import FormIndex, get_option_indices
from levsgl.calibration.shortfall import (
    UNCONDITIONAL,
    Conditions,
    describe_coverage_shortfall,
    describe_error_shortfall,
)
from levsgl.calibration.stored_model import StoredModel
from levsgl.errors import CalibrationError, RequestError, UnsupportedError
from levsgl.protocol.guarantee_keys import GUARANTEE_KEYS
from levsgl.protocol.layer_output import FINAL_LAYER, LayerOutput, LayerOutputs
from levsgl.protocol.request import Effort, Question, QuestionType
from levsgl.protocol.response import Answer, CalibrationKind, build_answer, get_option_labels
from levsgl.utils.fields import create_optional_field
from levsgl.utils.numeric import softmax


class TemperatureScaling(StoredModel):
    """The temperature for one type of question: `temperature` × (options / 2) ^ `exponent`."""

    temperature: PositiveFloat = 1.0
    exponent: float = Field(default=0.0, validation_alias="growth", serialization_alias="growth")
    curve: tuple[float, float, PositiveFloat] | None = create_optional_field()
    """(a, b, minimum) from a checkpoint's authors. The temperature is then a + b × ln(options)."""
    adjustment: Adjustment | None = create_optional_field()
    """Replaces the temperature where it applies. A question's own fit starts from the latter."""
    state_hashes: str = create_optional_field("")
    """The states that it was fitted on."""

    def get_temperature(self, option_count: int) -> float:
        """Return the temperature for a question with `option_count` options."""
        if self.curve:
            intercept, slope, minimum = self.curve
            return max(minimum, intercept + slope * math.log(option_count))
        return self.temperature * math.pow(option_count / 2, self.exponent)


class Match(NamedTuple):
    """A question's own calibration, with the form that it was fitted on."""

    calibration: QuestionCalibration
    form: Question


class LayerPrediction(NamedTuple):
    layer: int
    probabilities: list[float] | None
    """In `question.options` order. None if the output of `layer` is still needed."""


class Calibrator(StoredModel):
    """The calibration of one effort and number of option orders. The default changes nothing."""

    effort: Effort = "high"
    orders: Literal[1, 2] = 1
    general: dict[QuestionType, TemperatureScaling] = Field(default={})
    questions: dict[str, QuestionCalibration] = Field(default={})
    """Keyed by the fitted form's fingerprint, so that an edited question is a new one."""
    exit_depth: PositiveInt | None = create_optional_field()
    """The exit of effort "auto", or of "low" for a model that was not trained with one."""
    exit_probe: str = create_optional_field("")
    """The hidden state of a fixed prompt at `exit_depth`, which identifies a truncated model."""

    @property
    def has_heads(self) -> bool:
        return any(fit.has_head for fit in self.questions.values())

    @property
    def requires_fit(self) -> bool:
        """Whether it reads an untrained exit, whose label logprobs alone are near chance."""
        return self.effort == "low" and self.exit_depth is not None

    @model_validator(mode="after")
    def _check_fingerprints(self) -> Self:
        for fingerprint, calibration in self.questions.items():
            if calibration.question and calibration.question.fingerprint() != fingerprint:
                raise ValueError(f"question {calibration.name!r} was edited after it was fitted")
        return self

    @cached_property
    def form_index(self) -> FormIndex:
        return FormIndex(
            {key: fit.question for key, fit in self.questions.items() if fit.question},
            {key: len(fit.bias) for key, fit in self.questions.items() if not fit.question},
        )

    @cached_property
    def fit_names(self) -> frozenset[str]:
        return frozenset(fit.name for fit in self.questions.values())

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copy = super().model_copy(update=update, deep=deep)
        for name in ("form_index", "fit_names"):  # `update` may have replaced `questions`.
            copy.__dict__.pop(name, None)
        return copy

    def find_match(self, question: Question) -> Match | None:
        """Return the calibration fitted on any form of `question`, if there is one."""
        if not self.questions:
            return None
        form, fingerprint = question, question.fingerprint()
        if fingerprint not in self.questions:
            if not (fitted_form := self.form_index.find_form(question, fingerprint)):
                return None
            form, fingerprint = fitted_form, fitted_form.fingerprint()
        calibration = self.questions[fingerprint]
        # A fit that stores no question cannot be checked when it is loaded.
        if not calibration.question and len(calibration.bias) != len(form.options):
            raise CalibrationError(
                f"the calibration profile is corrupt: the bias of question {calibration.name!r} "
                f"has {len(calibration.bias)} values for {len(form.options)} options"
            )
        return Match(calibration, form)

    def get_calibration_kind(self, question: Question) -> CalibrationKind:
        return self._get_kind(question, self.find_match(question))

    def get_fitted_form(self, question: Question) -> Question:
        """Return the form in which to ask `question`, with its own guarantee fields."""
        match = self.find_match(question)
        if match is None or match.form is question:
            return question
        return match.form.model_copy(update={key: getattr(question, key) for key in GUARANTEE_KEYS})

    def predict(self, question: Question, outputs: LayerOutputs) -> LayerPrediction:
        """Return the answer of the first layer that is confident enough, given `outputs` so far."""
        match = self.find_match(question)
        fit, layer = match and match.calibration, FINAL_LAYER
        if self.exit_depth and self.effort == "low":
            layer = self.exit_depth
        elif self.exit_depth and match and (early_exit := match.calibration.early_exit):
            layer, exit_match = self.exit_depth, Match(early_exit.calibration, match.form)
            if not (output := _find_output(outputs, layer, early_exit.calibration)):
                return LayerPrediction(layer, None)
            probabilities = _apply_fit(exit_match, question, output)
            if max(probabilities) >= early_exit.threshold:
                return LayerPrediction(layer, probabilities)
            layer = FINAL_LAYER
        if not (output := _find_output(outputs, layer, fit)):
            return LayerPrediction(layer, None)
        if match:
            return LayerPrediction(layer, _apply_fit(match, question, output))
        return LayerPrediction(layer, self._apply_general(question, output.logprobs))

    def _apply_general(self, question: Question, logprobs: Sequence[float]) -> list[float]:
        scaling = self.general.get(question.type)
        if scaling and scaling.adjustment and scaling.adjustment.can_apply(len(logprobs)):
            return scaling.adjustment.compute_probabilities(logprobs)
        temperature = scaling.get_temperature(len(logprobs)) if scaling else 1.0
        return softmax([logprob / temperature for logprob in logprobs])

    def is_outdated(
        self, question: Question, has_revised_codes: Callable[[Question], bool]
    ) -> bool:
        """Whether `question` has a fit that was made on other label codes."""
        match = self.find_match(question)
        return bool(
            match and not match.calibration.has_checked_codes and has_revised_codes(match.form)
        )

    def check_codes(
        self, name: str, question: Question, has_revised_codes: Callable[[Question], bool]
    ) -> None:
        """Raise `CalibrationError` if the fit of `question` is outdated."""
        if self.is_outdated(question, has_revised_codes):
            raise CalibrationError(
                f"question {name!r} was fitted on label codes that misled the model, and has other "
                "codes now; recalibrate it: run levsgl calibrate on its labels, with the same --out"
            )

    def check_effort(self, name: str, question: Question) -> None:
        """Raise `UnsupportedError` if `question` needs a head at the exit, and has none."""
        if self.requires_fit and not self.find_match(question):
            raise UnsupportedError(
                f"question {name!r} has no head for effort 'low' in this prompt; use effort 'high' "
                "or 'auto', or run levsgl calibrate --effort low on labels for it"
            )

    def check_guarantees(self, name: str, question: Question) -> None:
        """Raise `RequestError` if `question`'s `x_max_error` or `x_coverage` is not certified."""
        if question.x_max_error or question.x_coverage:
            _find_thresholds(f"question {name!r}", question, self.find_match(question))

    def build_answer(
        self, question: Question, probabilities: Sequence[float], layer: int = FINAL_LAYER
    ) -> Answer:
        """Return the typed answer, with `x_abstain` and `x_set` if `question` requests them."""
        match = self.find_match(question)
        fields: dict[str, Any] = {"x_calibration": self._get_kind(question, match)}
        if self.effort == "auto":
            fields["x_effort"] = "high" if layer == FINAL_LAYER else "low"
        if question.x_max_error or question.x_coverage:
            threshold, set_thresholds = _find_thresholds("the question", question, match)
            fields["x_per_option"] = question.x_per_option or None
            if threshold is not None:
                fields["x_abstain"] = max(probabilities) < threshold
            if set_thresholds:
                labels = get_option_labels(question)
                ranked_indices = sorted(range(len(labels)), key=lambda index: -probabilities[index])
                fields["x_set"] = [
                    labels[index]
                    for index in ranked_indices
                    if probabilities[index] >= set_thresholds[index] or index == ranked_indices[0]
                ]
        return build_answer(question, probabilities, **fields)

    def _get_kind(self, question: Question, match: Match | None) -> CalibrationKind:
        if match:
            return "labels"
        return "general" if question.type in self.general else "none"


def _find_output(
    outputs: LayerOutputs, layer: int, fit: QuestionCalibration | None
) -> LayerOutput | None:
    """Return the output of `layer`, if it has all that `fit` needs."""
    output = outputs.get(layer)
    return None if output and fit and fit.head and output.hidden_state is None else output


def _apply_fit(match: Match, question: Question, output: LayerOutput) -> list[float]:
    calibration, form = match
    if form is question:
        return calibration.compute_probabilities(*output)
    logprobs = [output.logprobs[index] for index in get_option_indices(question, form)]
    probabilities = calibration.compute_probabilities(logprobs, output.hidden_state)
    return [probabilities[index] for index in get_option_indices(form, question)]


def _find_thresholds(
    subject: str, question: Question, match: Match | None
) -> tuple[float | None, list[float]]:
    """Return the abstention threshold and each option's set threshold, where they are requested.

    Raise `RequestError`, whose message starts with `subject`, if one is not certified.
    """
    if match is None or (evidence := match.calibration.evidence) is None:
        raise RequestError(
            f"{subject} asks for a guarantee, but it was never certified in this wording; "
            "run levsgl calibrate --certify on labels for it"
        )
    conditions: Conditions = UNCONDITIONAL
    if question.x_per_option:
        if evidence.true_labels is None:
            raise RequestError(
                f"{subject} sets x_per_option, but its fit does not record the held-out options; "
                "run levsgl calibrate --certify again"
            )
        indices = get_option_indices(match.form, question)
        conditions = dict(zip(indices, question.options, strict=True))
    training_count = match.calibration.label_count

    def build_error(guarantee: str, shortfall: str) -> RequestError:
        scope = " for each option" if question.x_per_option else ""
        return RequestError(
            f"{subject}: its {evidence.label_count} held-out labels cannot certify "
            f"{guarantee}{scope}: {shortfall}"
        )

    threshold, set_thresholds = None, []
    if max_error := question.x_max_error:
        threshold = evidence.find_threshold(max_error, list(conditions))
        if threshold is None:
            shortfall = describe_error_shortfall(evidence, training_count, max_error, conditions)
            raise build_error(f"an error under {max_error:g}", shortfall)
    if coverage := question.x_coverage:
        for index in conditions:
            if (set_threshold := evidence.get_set_threshold(coverage, index)) is None:
                shortfall = describe_coverage_shortfall(
                    evidence, training_count, coverage, conditions
                )
                raise build_error(f"a coverage of {coverage}", shortfall)
            set_thresholds.append(set_threshold)
    return threshold, set_thresholds * (1 if question.x_per_option else len(question.options))
