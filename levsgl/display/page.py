"""An evaluation as one self-contained HTML page."""

import base64
import io
from collections.abc import Sequence
from datetime import date
from html import escape

from levsgl import plots
from levsgl.calibration.observation import Observation
from levsgl.display.html import render_page_html, render_table_html
from levsgl.evaluation.learning_curve import compute_learning_curves
from levsgl.evaluation.metrics import get_accuracy_name
from levsgl.evaluation.report import Report, ReportComparison

_MAX_MATRIX_OPTION_COUNT = 20


def render_report_page(report: Report, comparison: ReportComparison | None = None) -> str:
    """Return an HTML document with the metrics of `report`, and each task's errors and plots."""
    profile = f"profile {report.profile_id}" if report.profile_id else "no local profile"
    fragments = [
        f"<p>{escape(report.source)}, {profile}, effort {report.effort}, {date.today()}</p>",
        report._repr_html_(),
        f"<p>{escape(comparison.format_summary())}</p>" if comparison else "",
        "<p><small>ECE uses 15 bins of the top probability. “Top half” is the "
        f"{get_accuracy_name(report.observations)} on the more certain half of the items. "
        "Intervals are by bootstrap. A learning curve is what <code>levsgl calibrate</code> would "
        "reach with that many of these labels.</small></p>",
    ]
    for name, observations in report.groups.items():
        fragments.append(f"<h2>{escape(name)}</h2>")
        if matrix := report.confusion_matrices.get(name):
            fragments.append(render_table_html(matrix.format_rows(_MAX_MATRIX_OPTION_COUNT)))
        fragments.append(_render_plots(name, observations))
    return render_page_html(f"Evaluation of {report.source}", "".join(fragments))


def _render_plots(name: str, observations: Sequence[Observation]) -> str:
    task_report = Report(name, observations)
    figures = {
        "Reliability": plots.reliability(task_report),
        "Risk against coverage": plots.risk_coverage(task_report),
    }
    if curves := compute_learning_curves(observations):
        figures["Learning curve"] = plots.learning_curve(curves)
    images = []
    for title, figure in figures.items():
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=130)
        encoded_image = base64.b64encode(buffer.getvalue()).decode()
        images.append(f'<img alt="{title}" src="data:image/png;base64,{encoded_image}">')
    return " ".join(images)
