"""Matplotlib figures of reports and benchmarks. Requires the `plots` extra."""

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from levsgl.errors import DataError, LevsglError
from levsgl.evaluation.learning_curve import LearningCurve
from levsgl.evaluation.metrics import (
    compute_metrics,
    compute_risk_coverage_curve,
    get_accuracy_name,
)
from levsgl.evaluation.report import Report
from levsgl.workflows.benchmark import LatencyMeasurement

try:
    from matplotlib.figure import Figure
except ModuleNotFoundError:
    raise LevsglError("plots need matplotlib; install levsgl's plots extra") from None

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Reports = Report | Mapping[str, Report]
_COLORS = ["#3b82f6", "#f59e0b", "#10b981", "#8b5cf6", "#ef4444", "#64748b"]


class InlineFigure(Figure):
    """A figure that a notebook displays without pyplot."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def reliability(reports: Reports) -> InlineFigure:
    """Plot accuracy against top probability for `reports`. The diagonal is perfect calibration."""
    figure, axes = _create_figure("Reliability", "top probability", _get_accuracy_name(reports))
    axes.plot([0, 1], [0, 1], "--", color="#999", linewidth=1)
    for name, report in _get_reports_by_name(reports).items():
        metrics = compute_metrics(report.observations)
        probabilities, accuracies, counts = np.array(
            [(x.probability, x.accuracy, x.count) for x in metrics.bins]
        ).T
        marker_sizes = 12 + 500 * counts / counts.sum()
        axes.scatter(
            probabilities,
            accuracies,
            marker_sizes,
            alpha=0.75,
            label=_escape_label(f"{name}, ECE {metrics.ece:.3f}"),
        )
    axes.set(xlim=(0, 1.04), ylim=(-0.04, 1.04))
    # Above the axes, so that the legend markers are distinct from the data points.
    axes.legend(
        frameon=False, loc="lower right", bbox_to_anchor=(1, 0.99), fontsize=8, markerscale=0.6
    )
    return figure


def risk_coverage(reports: Reports) -> InlineFigure:
    """Plot the error rate of `reports` against the fraction answered, most confident first."""
    risk_name = "error" if _get_accuracy_name(reports) == "accuracy" else "disagreement"
    figure, axes = _create_figure(
        "Risk against coverage", "share answered", f"{risk_name} among those answered"
    )
    for name, report in _get_reports_by_name(reports).items():
        risks = compute_risk_coverage_curve(report.observations)
        axes.plot(np.arange(1, len(risks) + 1) / len(risks), risks, label=_escape_label(name))
    axes.set(xlim=(0, 1), ylim=(0, max(0.1, axes.get_ylim()[1])))
    axes.legend(frameon=False)
    return figure


def learning_curve(curves: Sequence[LearningCurve]) -> InlineFigure:
    """Plot held-out accuracy against label count, for a calibration's `learning_curves`."""
    figure, axes = _create_figure("Learning curve", "labels", "held-out accuracy")
    for curve in curves:
        axes.plot(curve.label_counts, curve.accuracies, "o-", label=_escape_label(curve.name))
    counts = sorted({count for curve in curves[:1] for count in curve.label_counts})
    axes.set_xscale("log")
    axes.set_xticks(counts, map(str, counts))
    axes.minorticks_off()
    axes.legend(frameon=False)
    return figure


def cost(timings: Sequence[LatencyMeasurement]) -> InlineFigure:
    """Plot median latency against question count, for `timings` from `sweep_request_sizes`."""
    figure, axes = _create_figure(
        "Cost against the number of questions", "questions", "milliseconds"
    )
    for name in dict.fromkeys(timing.name for timing in timings):
        counts, latencies_ms = np.array(
            [(t.questions, t.p50_ms) for t in timings if t.name == name]
        ).T
        [line] = axes.plot(counts, latencies_ms, "o-", label=_escape_label(f"{name}, one request"))
        axes.plot(
            counts,
            counts * latencies_ms[0] / counts[0],
            ":",
            color=line.get_color(),
            label=_escape_label(f"{name}, singly (projected)"),
        )
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, fontsize=8)
    return figure


def effort(reports: Mapping[str, Report]) -> InlineFigure:
    """Plot the accuracy of `reports`, with its 95% interval, against median latency."""
    measure = _get_accuracy_name(reports)
    figure, axes = _create_figure(
        f"{measure.title()} against effort", "milliseconds per item", measure
    )
    for name, report in reports.items():
        metrics = compute_metrics(report.observations)
        if not metrics.latency_ms:
            raise DataError(f"{name!r} has no latencies: its run was saved by calibrate")
        error_bars = np.abs(np.subtract(metrics.intervals["accuracy"], metrics.accuracy))[:, None]
        axes.errorbar(
            metrics.latency_ms["p50"],
            metrics.accuracy,
            error_bars,
            fmt="o",
            capsize=4,
            label=_escape_label(name),
        )
    axes.set(xlim=(0, 1.15 * axes.get_xlim()[1]), ylim=(0, 1.02))
    axes.legend(frameon=False)
    return figure


def _create_figure(title: str, x_label: str, y_label: str) -> tuple[InlineFigure, "Axes"]:
    figure = InlineFigure(figsize=(5, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.set_prop_cycle(color=_COLORS)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return figure, axes


def _get_reports_by_name(reports: Reports) -> Mapping[str, Report]:
    return {reports.source: reports} if isinstance(reports, Report) else reports


def _get_accuracy_name(reports: Reports) -> str:
    return get_accuracy_name(
        [o for report in _get_reports_by_name(reports).values() for o in report.observations]
    )


def _escape_label(text: str) -> str:
    """Escape mathtext, and strip leading underscores, which hide a label from the legend."""
    return text.replace("$", r"\$").lstrip("_")
