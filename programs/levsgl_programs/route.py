"""Assign a message to one of several routes, or abstain."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import sglang as sgl
from sglang.lang.interpreter import ProgramState

import levsgl

NONE_OPTION = "none of these"


@dataclass(frozen=True)
class RouteDecision:
    route: str | None
    reason: Literal["chosen", "none fits", "unsure"]
    probabilities: dict[str, float]


def route_question(routes: Mapping[str, str | None], instructions: str) -> dict[str, object]:
    """Return the Choice that `route` asks for `routes` and `instructions`, for calibration."""
    if isinstance(routes, str):
        raise levsgl.RequestError(
            f"route requires a mapping as routes; got the string {routes!r:.40}"
        )
    if NONE_OPTION in routes:
        raise levsgl.RequestError(f"{NONE_OPTION!r} is a reserved key in routes; rename that route")
    return {
        "type": "choice",
        "instructions": instructions,
        "criteria": {**routes, NONE_OPTION: None},
    }


@sgl.function
def route(
    s: ProgramState,
    message: levsgl.State,
    routes: Mapping[str, str | None],
    instructions: str = "Which team should handle this message?",
    min_probability: float = 0.5,
    max_error: float | None = None,
) -> RouteDecision:
    """Return the route for `message`. `routes` maps a name to an optional description.

    Abstains below `min_probability` or, if `max_error` is set, below its certified threshold.
    """
    levsgl.read(s, message)
    question = route_question(routes, instructions) | {"x_max_error": max_error}
    answer = levsgl.decide(s, {"route": question})["route"]
    assert answer.type == "choice"
    probabilities = answer.probabilities
    if answer.x_abstain if max_error else probabilities[answer.choice] < min_probability:
        return RouteDecision(None, "unsure", probabilities)
    if answer.choice == NONE_OPTION:
        return RouteDecision(None, "none fits", probabilities)
    return RouteDecision(answer.choice, "chosen", probabilities)
