"""Labelled items, and the questions that they answer."""

import hashlib
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from levsgl.prompt.filters import format_as_line
from levsgl.protocol.request import (
    Content,
    Question,
    Questions,
    parse_questions,
    parse_request_questions,
)
from levsgl.utils.files import read_json


@dataclass(frozen=True, slots=True)
class TaskItem:
    """One state with its labelled questions."""

    task: str
    id: str
    state: Content
    questions: dict[str, Question]
    targets: dict[str, list[float]]
    """For each question, a distribution over its options. A hard label is one-hot."""
    model_labelled_names: frozenset[str] = frozenset()
    """The questions whose label a model wrote, in a file that a person has not fully reviewed."""
    selected_names: frozenset[str] = frozenset()
    """The questions for which this row is not part of a random sample."""

    @property
    def state_key(self) -> str:
        """A hash that is equal for states that differ only in case, whitespace or punctuation."""
        text = format_as_line(self.state)
        normalized_text = "".join(filter(str.isalnum, text.casefold())) or text
        return hashlib.sha256(normalized_text.encode()).hexdigest()[:24]


def read_questions(source: str | Path | Questions) -> dict[str, Question]:
    """Return the questions in `source`: a mapping, a request, or a JSON file of either."""
    raw_questions = source if isinstance(source, Mapping) else read_json(source)
    questions = raw_questions.get("questions") if isinstance(raw_questions, Mapping) else None
    is_request = isinstance(questions, Mapping) and not isinstance(questions.get("type"), str)
    return parse_request_questions(raw_questions) if is_request else parse_questions(raw_questions)


def sample_items(items: Sequence[TaskItem], max_count: int | None, seed: int = 0) -> list[TaskItem]:
    """Return up to `max_count` items per task. Samples with the same `seed` are nested."""
    sampled_items = []
    for task in dict.fromkeys(item.task for item in items):
        task_items = [item for item in items if item.task == task]
        if max_count is not None:
            random.Random(seed).shuffle(task_items)
        sampled_items += task_items[:max_count]
    return sampled_items
