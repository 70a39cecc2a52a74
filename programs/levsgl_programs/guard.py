"""Screen a text with several checks and a severity, in one wave."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import sglang as sgl
from sglang.lang.interpreter import ProgramState

import levsgl

DEFAULT_SEVERITY_LEVELS = ("Harmless", "Worth a look", "Dangerous")


@dataclass(frozen=True)
class Verdict:
    allowed: bool
    flagged: list[str]
    """The checks at or above the threshold, by descending probability."""
    probabilities: dict[str, float]
    severity: float
    """From 0 to 1, and 0 whenever nothing is flagged."""


@sgl.function
def guard(
    s: ProgramState,
    text: levsgl.State,
    checks: Mapping[str, str],
    threshold: float = 0.5,
    levels: Sequence[str] = DEFAULT_SEVERITY_LEVELS,
) -> Verdict:
    """Return a verdict that allows `text` unless a check's P(yes) is at least `threshold`.

    `checks` maps a name to a yes-or-no question. `levels` describes the severities, lowest first.
    """
    if isinstance(checks, str):
        raise levsgl.RequestError(
            f"guard requires a mapping as checks; got the string {checks!r:.40}"
        )
    if isinstance(levels, str):
        raise levsgl.RequestError(f"guard requires a list as levels; got the string {levels!r:.40}")
    levsgl.read(s, text)
    questions = {f"check {name}": levsgl.Noul(instructions=check) for name, check in checks.items()}
    severity_question = {
        "type": "score",
        "instructions": "How harmful is this?",
        "criteria": levels,
    }
    answers = levsgl.decide(s, {**questions, "severity": severity_question})
    probabilities = {
        name: cast(levsgl.NoulAnswer, answers[f"check {name}"]).noul for name in checks
    }
    flagged_checks = sorted(
        (name for name in checks if probabilities[name] >= threshold),
        key=lambda name: -probabilities[name],
    )
    score = cast(levsgl.ScoreAnswer, answers["severity"]).score
    # Branches are independent, so consistency between the checks and severity is enforced here.
    severity = score / max(1, len(levels) - 1) if flagged_checks else 0.0
    return Verdict(not flagged_checks, flagged_checks, probabilities, severity)
