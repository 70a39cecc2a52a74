"""The results of an evaluation, and of a paired comparison."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from levsgl.calibration.observation import Observation
from levsgl.errors import DataError
from levsgl.evaluation.error_analysis import (
    AbstentionMetrics,
    ConfusionMatrix,
    build_confusion_matrix,
    compute_abstention_metrics,
)
from levsgl.evaluation.metrics import (
    EvaluationMetrics,
    Interval,
    compute_log_losses,
    compute_mean_interval,
    compute_metrics,
    get_accuracy_name,
    get_correctness,
)
from levsgl.evaluation.probes import ProbeResult
from levsgl.evaluation.runs import read_run
from levsgl.protocol.layer_output import FINAL_LAYER
from levsgl.protocol.request import Effort

if TYPE_CHECKING:
    import pandas

_SUMMARY_METRICS = ("accuracy", "majority", "log_loss", "brier", "ece")
_MAX_QUESTION_GROUP_COUNT = 32
COLUMN_HEADERS = {
    "count": "n",
    "accuracy": "accuracy",
    "agreement": "agreement",
    "interval": "95%",
    "majority": "majority",
    "log_loss": "log loss",
    "brier": "Brier",
    "ece": "ECE",
    "top_half": "top half",
    "mae": "MAE",
    "p50": "p50 ms",
}


@dataclass(frozen=True)
class ReportComparison:
    """Paired differences from a baseline run. The field names are keys of `levsgl eval --json`."""

    count: int
    """The number of answers that both runs contain."""
    accuracy: float
    accuracy_interval: Interval
    log_loss: float
    log_loss_interval: Interval
    gained: list[str]
    """The `task/item/question` of each answer that is correct only in this run."""
    lost: list[str]
    """The `task/item/question` of each answer that is correct only in the baseline."""
    measure: str = "accuracy"
    """`agreement` if a model wrote some of the labels."""

    def format_summary(self) -> str:
        """Return the differences and their 95% intervals as one sentence."""
        return (
            "Against the other run, on {} shared items: {} {:+.3f} ({:+.3f} to {:+.3f}), "
            "log loss {:+.3f} ({:+.3f} to {:+.3f}); {} gained, {} lost."
        ).format(
            self.count,
            self.measure,
            self.accuracy,
            *self.accuracy_interval,
            self.log_loss,
            *self.log_loss_interval,
            len(self.gained),
            len(self.lost),
        )


@dataclass(frozen=True, repr=False)
class Report:
    source: str
    """The model name or endpoint URL."""
    observations: Sequence[Observation]
    probes: dict[str, ProbeResult] = field(default_factory=dict)
    fitted_count: int = 0
    """The number of observations that the calibration profile was fitted on."""
    profile_id: str | None = None
    effort: Effort = "high"

    @cached_property
    def groups(self) -> dict[str, list[Observation]]:
        """Observations by `task`, or by `task/question` if the task has 2 to 32 questions.

        Where only some labels are model-written, those have groups of their own.
        """
        has_human_labels = not all(o.is_model_labelled for o in self.observations)
        question_names = defaultdict(set)
        for observation in self.observations:
            question_names[observation.task].add(observation.name)
        groups = defaultdict(list)
        for observation in self.observations:
            group_name = observation.task
            if 1 < len(question_names[observation.task]) <= _MAX_QUESTION_GROUP_COUNT:
                group_name += f"/{observation.name}"
            if observation.is_model_labelled and has_human_labels:
                group_name += " (model-labelled)"
            groups[group_name].append(observation)
        return dict(groups)

    @cached_property
    def tasks(self) -> dict[str, EvaluationMetrics]:
        """The metrics of each entry of `groups`."""
        return {name: compute_metrics(group) for name, group in self.groups.items()}

    @cached_property
    def confusion_matrices(self) -> dict[str, ConfusionMatrix]:
        """For each entry of `groups` whose questions all have the same options."""
        return {n: m for n, group in self.groups.items() if (m := build_confusion_matrix(group))}

    @cached_property
    def abstention(self) -> dict[str, AbstentionMetrics]:
        """For each entry of `groups` that was evaluated with `max_error`."""
        return {
            n: m for n, group in self.groups.items() if (m := compute_abstention_metrics(group))
        }

    @cached_property
    def summaries(self) -> dict[str, dict[str, float]]:
        """The accuracy or agreement, majority, log_loss, brier and ece of each entry of `tasks`."""
        return {
            name: self._name_metrics(name, {key: getattr(metrics, key) for key in _SUMMARY_METRICS})
            for name, metrics in self.tasks.items()
        }

    @property
    def macro(self) -> dict[str, float]:
        """The unweighted mean of `summaries`, without model-labelled groups if there are others."""
        summaries = list(self.summaries.values())
        summaries = [summary for summary in summaries if "accuracy" in summary] or summaries
        keys = summaries[0] if summaries else ()
        return {key: fmean(summary[key] for summary in summaries) for key in keys}

    def compare(self, other: "Report | str | Path") -> ReportComparison:
        """Return this report minus `other`, a report or the path of a saved run."""
        if isinstance(other, Report):
            baseline_probabilities = {
                observation.key: observation.probabilities for observation in other.observations
            }
        else:
            _, answers = read_run(other)
            baseline_probabilities = {key: answer.probabilities for key, answer in answers.items()}
        observations = [
            observation
            for observation in self.observations
            if observation.key in baseline_probabilities
        ]
        if not observations:
            raise DataError("the two runs have no item in common")
        baseline_observations = [
            replace(observation, probabilities=baseline_probabilities[observation.key])
            for observation in observations
        ]
        accuracy_deltas = get_correctness(observations) - get_correctness(baseline_observations)
        loss_deltas = compute_log_losses(observations) - compute_log_losses(baseline_observations)
        names = [
            f"{observation.task}/{observation.id}/{observation.name}"
            for observation in observations
        ]
        return ReportComparison(
            len(observations),
            float(accuracy_deltas.mean()),
            compute_mean_interval(accuracy_deltas),
            float(loss_deltas.mean()),
            compute_mean_interval(loss_deltas),
            gained=[name for name, delta in zip(names, accuracy_deltas, strict=True) if delta > 0],
            lost=[name for name, delta in zip(names, accuracy_deltas, strict=True) if delta < 0],
            measure=get_accuracy_name(observations),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that `levsgl eval --json` prints."""
        return {
            "source": self.source,
            "tasks": {name: self._name_metrics(name, asdict(m)) for name, m in self.tasks.items()},
            "macro": self.macro,
            "probes": {name: asdict(probe) for name, probe in self.probes.items()},
            "fitted_count": self.fitted_count,
            "profile_id": self.profile_id,
            "confusion": {
                name: asdict(matrix)
                | {"metrics": {k: m._asdict() for k, m in matrix.compute_option_metrics().items()}}
                for name, matrix in self.confusion_matrices.items()
            },
            "abstention": {name: asdict(metrics) for name, metrics in self.abstention.items()},
        }

    def to_pandas(self) -> "pandas.DataFrame":
        """Return one row per entry of `tasks`."""
        import pandas

        rows = {
            name: {"count": metrics.count, **self.summaries[name], "mae": metrics.mae}
            for name, metrics in self.tasks.items()
        }
        return pandas.DataFrame.from_dict(rows, orient="index")

    def format_rows(self) -> list[list[str]]:
        """Return a header row and one row of formatted metrics per task, without empty columns."""
        rows = [
            (name, self._name_metrics(name, _format_metrics(metrics)))
            for name, metrics in self.tasks.items()
        ]
        columns = [key for key in COLUMN_HEADERS if any(key in cells for _, cells in rows)]
        if len(rows) > 1:
            rows.append(("macro", {key: f"{value:.3f}" for key, value in self.macro.items()}))
        return [
            ["task", *(COLUMN_HEADERS[key] for key in columns)],
            *([name, *(cells.get(key, "") for key in columns)] for name, cells in rows),
        ]

    def notes(self) -> list[str]:
        """Return one sentence per probe, and one for each reason to doubt the metrics."""
        descriptions = {"order": "Reversing the options", "polarity": "Negating the question"}
        notes = [
            f"{descriptions[name]} changed {probe.changed:.0%} of {probe.count} decisions, "
            f"and moved raw probabilities by {probe.shift:.2f} on average."
            for name, probe in self.probes.items()
        ]
        notes += [f"{name}: {m.format_summary()}." for name, m in self.abstention.items()]
        notes += self.format_constant_predictions()
        label_count = len(self.observations)
        if self.effort == "auto":
            exit_rate = fmean(observation.layer != FINAL_LAYER for observation in self.observations)
            notes.append(f"The early exit gave {exit_rate:.0%} of the answers.")
        if model_label_count := sum(
            observation.is_model_labelled for observation in self.observations
        ):
            notes.append(
                f"A model wrote {model_label_count} of these {label_count} labels. Their figures "
                "measure agreement with that model, and not correctness."
            )
        if selected_count := sum(observation.is_selected for observation in self.observations):
            notes.append(
                f"{selected_count} of these {label_count} labels are not from a random sample, so "
                "the figures do not describe the traffic."
            )
        if self.fitted_count:
            notes.append(
                f"The profile was fitted on {self.fitted_count} of these {label_count} labels, "
                "so the figures are optimistic; evaluate on other rows."
            )
        return notes

    def format_constant_predictions(self) -> list[str]:
        return [
            f"{name}: every answer is {option!r}, so the answers say nothing about a state."
            for name, matrix in self.confusion_matrices.items()
            if (option := matrix.find_constant_prediction()) is not None
        ]

    def _name_metrics(self, group_name: str, metrics: dict[str, Any]) -> dict[str, Any]:
        return _rename_accuracy(metrics, get_accuracy_name(self.groups[group_name]))

    def __repr__(self) -> str:
        summary = ", ".join(f"{key} {value:.3f}" for key, value in self.macro.items())
        return f"<Report {self.source}: {summary}>"

    def _repr_html_(self) -> str:
        from levsgl.display.html import render_table_html

        return render_table_html(self.format_rows(), self.notes())


def _rename_accuracy(metrics: dict[str, Any], accuracy_name: str) -> dict[str, Any]:
    """Return `metrics` with `accuracy` replaced by `accuracy_name` in its keys, at any depth."""
    return {
        key.replace("accuracy", accuracy_name): _rename_value(value, accuracy_name)
        for key, value in metrics.items()
    }


def _rename_value(value: object, accuracy_name: str) -> object:
    if isinstance(value, list):
        return [_rename_value(item, accuracy_name) for item in value]
    return _rename_accuracy(value, accuracy_name) if isinstance(value, dict) else value


def _format_metrics(metrics: EvaluationMetrics) -> dict[str, str]:
    return {
        **{key: f"{getattr(metrics, key):.3f}" for key in _SUMMARY_METRICS},
        **{key: f"{value:.0f}" for key, value in metrics.latency_ms.items()},
        **({} if metrics.mae is None else {"mae": f"{metrics.mae:.2f}"}),
        "count": str(metrics.count),
        "interval": "{:.2f}-{:.2f}".format(*metrics.intervals["accuracy"]),
        "top_half": f"{metrics.selective_accuracy['50%']:.3f}",
    }
