"""Writes an evaluation's misclassified rows as a table."""

from collections.abc import Sequence
from pathlib import Path

from levsgl.data.tasks import TaskItem
from levsgl.data.writer import write_table
from levsgl.evaluation.report import Report
from levsgl.protocol.response import get_option_labels

_COLUMNS = ("task", "id", "question", "label", "prediction", "probability", "abstain", "state")


def write_errors(path: str | Path, items: Sequence[TaskItem], report: Report) -> None:
    """Write the errors in `report`, the evaluation of `items`, the most confident first."""
    states = (item.state for item in items for _ in item.questions)
    errors = [
        (o, state) for o, state in zip(report.observations, states, strict=True) if not o.is_correct
    ]
    rows = []
    for error, state in sorted(errors, key=lambda pair: -max(pair[0].probabilities)):
        labels = get_option_labels(error.question)
        answers = labels[error.true_label], labels[error.predicted_label]
        probability = round(max(error.probabilities), 6)
        rows.append(
            (error.task, error.id, error.name, *answers, probability, error.is_abstained, state)
        )
    write_table(path, _COLUMNS, lambda: rows)
