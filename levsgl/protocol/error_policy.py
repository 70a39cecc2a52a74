"""An operator's error limits, which stand in for `x_max_error` on each question."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Self

from levsgl.errors import RequestError
from levsgl.protocol.request import Question

type MaxError = float | Mapping[str, float] | ErrorPolicy | None
"""One rate for all questions, or rates by question name."""


@dataclass(frozen=True)
class ErrorPolicy:
    default_rate: float | None = None
    rates: Mapping[str, float] = field(default_factory=dict)
    """By question name. These replace `default_rate`."""

    def __post_init__(self) -> None:
        for rate in (self.default_rate, *self.rates.values()):
            if rate is not None and not (isinstance(rate, float) and 0 < rate < 1):
                raise RequestError(f"max_error must be between 0 and 1, such as 0.05; got {rate!r}")

    @classmethod
    def from_value(cls, max_error: MaxError) -> "ErrorPolicy":
        if isinstance(max_error, ErrorPolicy):
            return max_error
        return cls(None, max_error) if isinstance(max_error, Mapping) else cls(max_error)

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[str, float]]) -> Self:
        """Return the policy of names and rates. The default rate has an empty name."""
        rates = dict(pairs)
        return cls(rates.pop("", None), rates)

    def __bool__(self) -> bool:
        return bool(self.default_rate or self.rates)

    def get_rate(self, name: str) -> float | None:
        return self.rates.get(name, self.default_rate)

    def check_names(self, question_names: Collection[str]) -> None:
        """Raise `RequestError` if a rate is for none of `question_names`."""
        if unknown_names := sorted(self.rates.keys() - set(question_names)):
            raise RequestError(
                f"max_error names no question: {', '.join(map(repr, unknown_names))}"
            )

    def check_and_apply(self, questions: Mapping[str, Question]) -> dict[str, Question]:
        """Like `apply`, for `questions` that must include every name in `rates`."""
        self.check_names(questions)
        return self.apply(questions)

    def apply(self, questions: Mapping[str, Question]) -> dict[str, Question]:
        """Return `questions` with the policy's `x_max_error`, unless their own is stricter."""
        return {
            name: question.model_copy(update={"x_max_error": min(rate, question.x_max_error or 1)})
            if (rate := self.get_rate(name))
            else question
            for name, question in questions.items()
        }
