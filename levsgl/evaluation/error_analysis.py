"""Where a task's errors are: by option, and among the answers that do not abstain."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from levsgl.calibration.observation import Observation


class OptionMetrics(NamedTuple):
    precision: float | None
    """None if the option was never predicted."""
    recall: float | None
    """None if the option has no label."""
    support: int


@dataclass(frozen=True)
class ConfusionMatrix:
    options: list[str]
    counts: list[list[int]]
    """Rows are true options, and columns are predicted options."""

    def compute_option_metrics(self) -> dict[str, OptionMetrics]:
        predicted_counts = map(sum, zip(*self.counts, strict=True))
        return {
            option: OptionMetrics(
                row[index] / predicted_count if predicted_count else None,
                row[index] / sum(row) if any(row) else None,
                sum(row),
            )
            for index, (option, row, predicted_count) in enumerate(
                zip(self.options, self.counts, predicted_counts, strict=True)
            )
        }

    def find_constant_prediction(self) -> str | None:
        """Return the only option that is ever predicted, if the labels have several."""
        metrics = self.compute_option_metrics()
        predicted_options = [option for option, m in metrics.items() if m.precision is not None]
        is_constant = len(predicted_options) == 1 and sum(map(any, self.counts)) > 1
        return predicted_options[0] if is_constant else None

    def format_rows(self, max_column_count: int) -> list[list[str]]:
        """Return each option's metrics and, up to `max_column_count` options, its predictions."""
        has_counts = len(self.options) <= max_column_count
        columns = [f"→ {option}" for option in self.options] if has_counts else []
        rows = [["true option", "n", "precision", "recall", *columns]]
        for (option, metrics), counts in zip(
            self.compute_option_metrics().items(), self.counts, strict=True
        ):
            rates = ["-" if rate is None else f"{rate:.3f}" for rate in metrics[:2]]
            rows.append([option, str(metrics.support), *rates, *map(str, counts * has_counts)])
        return rows


@dataclass(frozen=True)
class AbstentionMetrics:
    coverage: float
    """The fraction of the answers that do not abstain."""
    error: float | None
    """The error rate of those answers, or None if there are none."""

    def format_summary(self) -> str:
        error = "" if self.error is None else f", with {self.error:.1%} error among them"
        return f"answers {self.coverage:.1%} under the error limit{error}"


def build_confusion_matrix(observations: Sequence[Observation]) -> ConfusionMatrix | None:
    """Return the matrix of `observations`, or None unless they all have the same options."""
    options = list(observations[0].question.options)
    if any(list(observation.question.options) != options for observation in observations):
        return None
    counts = Counter((o.true_label, o.predicted_label) for o in observations)
    indices = range(len(options))
    return ConfusionMatrix(options, [[counts[i, j] for j in indices] for i in indices])


def compute_abstention_metrics(observations: Sequence[Observation]) -> AbstentionMetrics | None:
    """Return the metrics of the observations that have an error limit, if any do."""
    if not (rows := [o for o in observations if o.is_abstained is not None]):
        return None
    errors = [not row.is_correct for row in rows if not row.is_abstained]
    return AbstentionMetrics(len(errors) / len(rows), fmean(errors) if errors else None)
