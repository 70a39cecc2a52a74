"""Extract values by selecting among regular expression matches, so each is a span of the text."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import sglang as sgl
from sglang.lang.interpreter import ProgramState

import levsgl

EMAIL = r"[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+"
MONEY = r"[$€£]\s?\d+(?:[,.]\d+)*"
DATE = r"\b\d{4}-\d{2}-\d{2}\b"
NONE_OPTION = "none of these"


class Span(NamedTuple):
    text: str
    start: int
    """The character offset of its first occurrence."""
    probability: float


@sgl.function
def extract(
    s: ProgramState, text: str, fields: Mapping[str, tuple[str, str]]
) -> dict[str, Span | None]:
    """Return the selected span of `text` for each field, or None if no candidate applies.

    `fields` maps a name to a question and to a regular expression for its candidates.
    """
    if isinstance(fields, str) or any(isinstance(field, str) for field in fields.values()):
        raise levsgl.RequestError(
            "extract requires fields to map each name to a (question, pattern) pair; got a string"
        )
    start_offsets: dict[str, dict[str, int]] = {name: {} for name in fields}
    for name, (_, pattern) in fields.items():
        for match in re.finditer(pattern, text):
            start_offsets[name].setdefault(match[0], match.start())
    questions = {
        name: {
            "type": "choice",
            "instructions": question,
            "criteria": dict.fromkeys([*start_offsets[name], NONE_OPTION]),
        }
        for name, (question, _) in fields.items()
        if start_offsets[name]
    }
    levsgl.read(s, text)
    answers = levsgl.decide(s, questions) if questions else {}
    spans: dict[str, Span | None] = dict.fromkeys(fields)
    for name, answer in answers.items():
        assert answer.type == "choice"
        if (start := start_offsets[name].get(answer.choice)) is not None:
            spans[name] = Span(answer.choice, start, answer.probabilities[answer.choice])
    return spans
