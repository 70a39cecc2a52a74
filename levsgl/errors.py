"""The exception hierarchy. Each message is one line and names the cause."""

from typing import Any


class LevsglError(Exception):
    """The base of all levsgl errors."""


class RequestError(LevsglError, ValueError):
    """An invalid request, or one that the decider cannot answer."""


class SchemaError(RequestError):
    """A request that fails validation. `problems` holds pydantic's `loc`, `msg` and `type`."""

    def __init__(self, problems: list[dict[str, Any]]) -> None:
        first_problem = problems[0]
        field_path = ".".join(map(str, first_problem["loc"])) or "request"
        remaining_count_text = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        super().__init__(f"{field_path}: {first_problem['msg']}{remaining_count_text}")
        self.problems = problems

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problems,), vars(self) | {"args": self.args}


class LimitError(RequestError):
    """A request that exceeds the limit on options, levels, questions or nesting depth."""


class TooManyTokensError(RequestError):
    """A prompt longer than the model's context, or a request above the total token limit."""


class UnsupportedError(RequestError):
    """An operation that the model or the engine does not support."""


class StateNotFoundError(RequestError):
    """A pinned state that was released, has expired or never existed."""


class QuotaError(LevsglError):
    """Pinning the state would exceed the cache's pin capacity or an API key's quota."""


class ModelError(LevsglError):
    """A model, tokenizer or prompt format that cannot be loaded or used."""


class CalibrationError(LevsglError):
    """A profile that does not belong to the decider, or data that cannot be fitted."""


class DataError(LevsglError):
    """A data file that cannot be read or written."""


class ProgramError(LevsglError):
    """An SGLang program that cannot be converted to prompts."""


class EngineError(LevsglError):
    """The engine failed, or returned an invalid output."""


class EngineUnavailableError(EngineError):
    """The engine cannot be reached. A retry may succeed."""


class DeadlineError(LevsglError, TimeoutError):
    """The call exceeded its `timeout`."""


class StoppedError(LevsglError):
    """The call was cancelled, or its decider is closed."""


def get_first_line(error: BaseException) -> str:
    """Return the first line of `error`'s message, or its type name if the message is empty."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
