"""The parameters fitted on the labels of one question."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, field_serializer, model_validator

from levsgl.calibration.conformal import Evidence
from levsgl.calibration.drift import AnswerDistribution
from levsgl.calibration.linear_head import LinearHead
from levsgl.calibration.stored_model import StoredModel
from levsgl.protocol.layer_output import HiddenState
from levsgl.protocol.request import Question
from levsgl.utils.fields import create_optional_field
from levsgl.utils.numeric import softmax


class EarlyExit(StoredModel):
    """For effort "auto": the exit answers if its top probability is at least `threshold`."""

    threshold: float
    calibration: "QuestionCalibration"


class QuestionCalibration(StoredModel):
    name: str
    label_count: int = Field(validation_alias="labels", serialization_alias="labels")
    temperature: PositiveFloat
    bias: list[float] = Field(min_length=1)
    evidence: Evidence | None = None
    question: Annotated[Question, Field(discriminator="type")] | None = create_optional_field()
    """The form that was fitted. None in a fit from levsgl 0.1."""
    unlabelled_indices: tuple[NonNegativeInt, ...] = create_optional_field(())
    """The options that had no label. `bias` does not change their probabilities."""
    unlabelled_temperature: PositiveFloat | None = create_optional_field()
    """The temperature of those options, if `temperature` is low enough to suppress them."""
    state_hashes: str = create_optional_field("")
    """The states that it was fitted on."""
    is_model_labelled: bool = create_optional_field(False)
    """Whether a model wrote any of the labels that it was fitted on."""
    has_checked_codes: bool = create_optional_field(False)
    """False in a fit from levsgl 0.1, whose label codes differ for some questions."""
    head: LinearHead | None = create_optional_field()
    """Replaces `temperature` and `bias` among the labelled options."""
    early_exit: EarlyExit | None = create_optional_field()
    answer_distribution: AnswerDistribution | None = create_optional_field()

    @property
    def has_head(self) -> bool:
        return bool(self.head or (self.early_exit and self.early_exit.calibration.head))

    @field_serializer("question")
    def _serialize_question(self, question: Question | None) -> dict[str, Any] | None:
        return question.wire() if question else None

    @model_validator(mode="after")
    def _check_option_count(self) -> Self:
        option_count = len(self.bias)
        if self.question and len(self.question.options) != option_count:
            raise ValueError(
                f"bias has {option_count} values for {len(self.question.options)} options"
            )
        for part in (self.head, self.early_exit.calibration if self.early_exit else None):
            if part and len(part.bias) != option_count:
                raise ValueError(f"a head or an exit does not have {option_count} options")
        true_labels = self.evidence.true_labels if self.evidence else None
        if (index := max((0, *self.unlabelled_indices, *(true_labels or ())))) >= option_count:
            raise ValueError(f"option index {index} is out of range for {option_count} options")
        if len(set(self.unlabelled_indices)) == option_count:
            raise ValueError("unlabelled_indices has every option")
        return self

    def compute_probabilities(
        self, logprobs: Sequence[float], hidden_state: HiddenState | None = None
    ) -> list[float]:
        """Return the probabilities for `logprobs`. Both are in the fitted option order."""
        if self.head:
            logits = self.head.compute_logits(logprobs, hidden_state)
        else:
            logits = [x / self.temperature + b for x, b in zip(logprobs, self.bias, strict=True)]
        return self.normalize_logits(logits, logprobs)

    def normalize_logits(self, logits: Sequence[float], logprobs: Sequence[float]) -> list[float]:
        """Return the softmax of `logits`, with the unlabelled options' mass from `logprobs`."""
        if not self.unlabelled_indices:
            return softmax(logits)
        temperature = self.unlabelled_temperature or self.temperature
        probabilities = softmax([logprob / temperature for logprob in logprobs])
        labelled_indices = sorted(set(range(len(logits))) - set(self.unlabelled_indices))
        labelled_mass = sum(probabilities[index] for index in labelled_indices)
        fractions = softmax([logits[index] for index in labelled_indices])
        for index, fraction in zip(labelled_indices, fractions, strict=True):
            probabilities[index] = min(1.0, labelled_mass * fraction)
        return probabilities
