"""A fitted profile, with its held-out figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from levsgl.calibration.observation import Observation
from levsgl.calibration.profile import Profile
from levsgl.evaluation.calibration_notes import format_calibration_notes
from levsgl.evaluation.learning_curve import LearningCurve
from levsgl.evaluation.report import COLUMN_HEADERS, Report
from levsgl.protocol.layer_output import FINAL_LAYER


@dataclass(frozen=True)
class CalibrationResult:
    """`before` is uncalibrated, and `after` is cross-validated. Both are on the same rows."""

    profile: Profile
    before: Report
    after: Report
    learning_curves: Sequence[LearningCurve] = ()

    def format_rows(self) -> list[list[str]]:
        """Return a header row and, per task, each metric as `before → after`, and its fit."""
        before, after = self.before, self.after
        entries = [(name, before.summaries[name], m) for name, m in after.summaries.items()]
        if len(entries) > 1:
            entries.append(("macro", before.macro, after.macro))
        keys = [
            key
            for key in ("accuracy", "agreement", "log_loss", "ece")
            if any(key in metrics for _, _, metrics in entries)
        ]
        rows = [["held out, raw → calibrated", "n", *(COLUMN_HEADERS[key] for key in keys), "fit"]]
        for name, raw_metrics, metrics in entries:
            cells = [
                f"{raw_metrics[key]:.3f} → {metrics[key]:.3f}" if key in metrics else ""
                for key in keys
            ]
            group = after.groups.get(name, [])
            rows.append([name, str(len(group) or ""), *cells, self._describe_fits(group)])
        return rows

    def notes(self) -> list[str]:
        """Return what each question certifies, its rates by option, and its learning curve."""
        return [
            *format_calibration_notes(self.profile.calibrations[-1], self.after.observations),
            *self.after.format_constant_predictions(),
            *(curve.format_summary() for curve in self.learning_curves),
        ]

    def _describe_fits(self, observations: Sequence[Observation]) -> str:
        calibrator = self.profile.calibrations[-1]
        matches = (calibrator.find_match(observation.question) for observation in observations)
        kinds = {("head" if m.calibration.head else "bias") if m else "general" for m in matches}
        description = ", ".join(sorted(kinds))
        if not (observations and calibrator.exit_depth):
            return description
        if calibrator.effort == "low":
            return f"{description} at layer {calibrator.exit_depth}"
        exit_rate = fmean(observation.layer != FINAL_LAYER for observation in observations)
        return f"{description}; {exit_rate:.0%} at layer {calibrator.exit_depth}"

    def _repr_html_(self) -> str:
        from levsgl.display.html import render_table_html

        return render_table_html(self.format_rows(), self.notes())
