"""The options that accompany a request through the decider."""

from dataclasses import dataclass

from levsgl.protocol.request import Effort, Questions, State


@dataclass(frozen=True, slots=True)
class RequestOptions:
    effort: Effort = "high"
    orders: int = 1
    """The count of option orders to average over: 1 or 2."""
    timeout: float | None = None
    """In seconds. None means no deadline."""


def build_request_body(
    state: State, questions: Questions, options: RequestOptions, model: str | None = None
) -> dict[str, object]:
    """Return the unvalidated body of a `Request`. `options.timeout` is not part of it."""
    return {
        "model": model,
        "state": state,
        "questions": questions,
        "x_effort": options.effort,
        "x_orders": options.orders,
    }
