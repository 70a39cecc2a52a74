"""Measures the sensitivity of answers to option order and to negation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from levsgl.calibration.observation import Observation
from levsgl.data.tasks import TaskItem
from levsgl.evaluation.variations import negate_question, reorder_options
from levsgl.protocol.request import Question
from levsgl.utils.numeric import softmax


@dataclass(frozen=True)
class ProbeResult:
    """The field names are the keys that `levsgl eval --json` prints."""

    count: int
    """The number of question pairs."""
    changed: float
    """The fraction of pairs whose predicted labels differ."""
    shift: float
    """The mean total variation distance between the uncalibrated distributions of a pair."""


def run_probes(
    items: Sequence[TaskItem],
    collect_observations: Callable[[Sequence[TaskItem]], list[Observation]],
) -> dict[str, ProbeResult]:
    """Return the results of `order` (each Choice reversed) and `polarity` (each Noul negated).

    A probe is omitted if `items` has no question of its type.
    """
    results = {}
    for probe_name, question_type in (("order", "choice"), ("polarity", "noul")):
        original_items, reversed_items = [], []
        for item in items:
            questions = {name: q for name, q in item.questions.items() if q.type == question_type}
            reversed_questions = {name: _reverse_question(q) for name, q in questions.items()}
            original_items.append(replace(item, questions=questions))
            reversed_items.append(replace(item, questions=reversed_questions))
        distribution_pairs = [
            (np.array(softmax(baseline.logprobs)), np.array(softmax(variant.logprobs)[::-1]))
            for baseline, variant in zip(
                collect_observations(original_items),
                collect_observations(reversed_items),
                strict=True,
            )
        ]
        if distribution_pairs:
            flip_rate = np.mean([p.argmax() != q.argmax() for p, q in distribution_pairs])
            mean_distance = np.mean([np.abs(p - q).sum() / 2 for p, q in distribution_pairs])
            results[probe_name] = ProbeResult(
                len(distribution_pairs), float(flip_rate), float(mean_distance)
            )
    return results


def _reverse_question(question: Question) -> Question:
    """Return a question whose options correspond to those of `question` in reverse order."""
    if question.type == "choice":
        return reorder_options(question, range(len(question.criteria))[::-1])
    return negate_question(question) if question.type == "noul" else question
