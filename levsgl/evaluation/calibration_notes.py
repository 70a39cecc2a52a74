"""The sentences that follow a calibration's table: guarantees, rates by option, and notices."""

from collections.abc import Sequence
from statistics import fmean
from textwrap import shorten

from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.conformal import Evidence, compute_row_rate
from levsgl.calibration.fitting import group_by_fingerprint
from levsgl.calibration.observation import Observation
from levsgl.calibration.per_question import MIN_STATE_COUNT
from levsgl.calibration.question_calibration import QuestionCalibration
from levsgl.calibration.shortfall import UNCONDITIONAL, Conditions, describe_error_shortfall

_MAX_ERRORS = (0.05, 0.1, 0.2)
_COVERAGE = 0.9


def format_calibration_notes(
    calibrator: Calibrator, held_out_observations: Sequence[Observation]
) -> list[str]:
    """Return the notes on each fit of `calibrator`, and then on `held_out_observations`."""
    observations_by_fingerprint = group_by_fingerprint(held_out_observations)
    notes = []
    for fingerprint, calibration in calibrator.questions.items():
        observations = observations_by_fingerprint.get(fingerprint, [])
        if calibration.evidence:
            notes += _format_evidence(calibration, calibration.evidence)
        else:
            notes += _format_option_errors(calibration.name, observations)
        if calibration.question and calibration.unlabelled_indices:
            option_names = list(calibration.question.options)
            names = ", ".join(repr(option_names[i]) for i in calibration.unlabelled_indices)
            notes.append(
                f"{calibration.name}: the fit had no label for {names}, and so has no bias "
                "for or against it; add labels to calibrate it."
            )
    unfitted_names = [
        observations[0].name
        for fingerprint, observations in observations_by_fingerprint.items()
        if fingerprint not in calibrator.questions
    ]
    if unfitted_names:
        notes.append(
            f"No fit of its own, and so no guarantee, for {len(unfitted_names)} question(s) named "
            f"{shorten(', '.join(dict.fromkeys(unfitted_names)), 80)}: that takes "
            f"{MIN_STATE_COUNT} labelled states in a per-question fit."
        )
    if names := ", ".join(
        sorted(
            {
                observation.name
                for observation in held_out_observations
                if observation.is_model_labelled
            }
        )
    ):
        notes.append(
            f"A model wrote labels for {names}. They back no guarantee, and are left out of a fit "
            f"that has {MIN_STATE_COUNT} labels by people."
        )
    return notes


def format_fit_rows(calibrator: Calibrator) -> list[list[str]]:
    """Return a header row, and one row for each fit of `calibrator`."""
    rows = [["question", "type", "options", "fit", "labels", "held out"]]
    for fit in calibrator.questions.values():
        parts = (
            "head" if fit.head else "bias",
            "early exit" * bool(fit.early_exit),
            "model-labelled" * fit.is_model_labelled,
        )
        question_type = fit.question.type if fit.question else ""
        counts = fit.label_count, fit.evidence.label_count if fit.evidence else 0
        description = ", ".join(filter(None, parts))
        rows.append([fit.name, question_type, str(len(fit.bias)), description, *map(str, counts)])
    return rows + [["any other", kind, "", "general", "", ""] for kind in calibrator.general]


def _format_evidence(calibration: QuestionCalibration, evidence: Evidence) -> list[str]:
    guarantees = _format_guarantees(calibration, evidence, UNCONDITIONAL)
    notes = [f"{calibration.name} ({evidence.label_count} held-out labels): {guarantees}."]
    if calibration.question is None or evidence.true_labels is None:
        return notes
    conditions: Conditions = dict(enumerate(calibration.question.options))
    notes += [
        f"  Rows labelled {name!r}: {_format_option_rates(evidence, index)}."
        for index, name in conditions.items()
    ]
    return [
        *notes,
        f"  With x_per_option: {_format_guarantees(calibration, evidence, conditions)}.",
    ]


def _format_guarantees(
    calibration: QuestionCalibration, evidence: Evidence, conditions: Conditions
) -> str:
    def format_guarantee(max_error: float) -> str:
        if (threshold := evidence.find_threshold(max_error, list(conditions))) is None:
            reason = describe_error_shortfall(
                evidence, calibration.label_count, max_error, conditions
            )
            return f"cannot certify ({reason})"
        rows = evidence.sample.rows
        return f"answers {compute_row_rate(rows, lambda row: row.top_probability >= threshold):.0%}"

    return "; ".join(f"under {rate:.0%} error, {format_guarantee(rate)}" for rate in _MAX_ERRORS)


def _format_option_rates(evidence: Evidence, option_index: int | None) -> str:
    sample = evidence.get_sample(option_index)
    text = f"{len(sample.states)} held out"
    if not sample.rows:
        return text
    text += f", {compute_row_rate(sample.rows, lambda row: row.is_error):.0%} error"
    if (threshold := evidence.get_set_threshold(_COVERAGE)) is None:
        return text
    coverage = compute_row_rate(
        sample.rows, lambda row: not row.is_error or row.true_label_probability >= threshold
    )
    return f"{text}, {coverage:.0%} covered by {_COVERAGE:.0%} sets"


def _format_option_errors(name: str, observations: Sequence[Observation]) -> list[str]:
    if not (
        human_labelled := [
            observation for observation in observations if not observation.is_model_labelled
        ]
    ):
        return []
    rates = [
        f"{option_name!r} {fmean(errors):.0%} of {len(errors)}"
        for index, option_name in enumerate(human_labelled[0].question.options)
        if (
            errors := [
                not observation.is_correct
                for observation in human_labelled
                if observation.true_label == index
            ]
        )
    ]
    return [f"{name}, held-out error by true option: {', '.join(rates)}."]
