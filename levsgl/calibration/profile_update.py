"""Decides which stored fits a new fit may replace, so that no update weakens a profile unasked."""

from collections.abc import Sequence
from dataclasses import dataclass

from levsgl.calibration.calibrator import Calibrator, TemperatureScaling
from levsgl.calibration.fitting import group_by_fingerprint
from levsgl.calibration.observation import Observation, count_states
from levsgl.calibration.profile import Profile
from levsgl.calibration.question_calibration import QuestionCalibration
from levsgl.calibration.state_hashes import decode_state_hashes
from levsgl.models.identity import ModelIdentity


@dataclass(frozen=True)
class CalibratorUpdate:
    calibrator: Calibrator
    kept_fingerprints: frozenset[str]
    """The labelled questions that a stored fit still answers, and not this run's."""
    notes: tuple[str, ...]


def update_calibrator(
    stored: Calibrator,
    fitted: Calibrator,
    observations: Sequence[Observation],
    *,
    per_question: bool,
    replace: bool,
) -> CalibratorUpdate:
    """Return `fitted` with each fit of `stored` that it lacks or, unless `replace`, would weaken.

    `observations` are those that `fitted` was fitted on, in the fitted forms of `stored`.
    """
    general, questions = stored.general | fitted.general, stored.questions | fitted.questions
    kept_fingerprints, notes = set(), []

    def add_note(description: str, is_kept: bool, is_replaceable: bool = True) -> None:
        hint = " To replace it, pass --replace (replace=True)." if is_replaceable else ""
        notes.append(f"Kept {description}.{hint}" if is_kept else f"Discarded {description}.")

    for question_type, stored_scaling in stored.general.items():
        stored_count, new_count = map(
            _count_fitted_states, (stored_scaling, general[question_type])
        )
        if new_count < stored_count:
            description = f"the stored general fit for {question_type} ({stored_count} states)"
            add_note(f"{description}: this run has only {new_count} states", not replace)
            if not replace:
                general[question_type] = stored_scaling
                kept_fingerprints |= {
                    observation.question.fingerprint()
                    for observation in observations
                    if observation.question.type == question_type
                }
    for fingerprint, question_observations in group_by_fingerprint(observations).items():
        stored_fit, new_fit = stored.questions.get(fingerprint), fitted.questions.get(fingerprint)
        if not (
            stored_fit and (reason := _find_regression(stored_fit, new_fit, question_observations))
        ):
            continue
        # A question with too few labels for a fit keeps its stored one, even with `replace`.
        is_replaceable = bool(new_fit) or not per_question
        is_kept = not (replace and is_replaceable)
        add_note(f"{_describe_fit(stored_fit)}: {reason}", is_kept, is_replaceable)
        if is_kept:
            questions[fingerprint] = stored_fit
            kept_fingerprints.add(fingerprint)
        elif new_fit is None:
            del questions[fingerprint]
    calibrator = fitted.model_copy(update={"general": general, "questions": questions})
    return CalibratorUpdate(calibrator, frozenset(kept_fingerprints), tuple(notes))


def merge_profiles(stored: Profile, other: Profile) -> Profile:
    """Return `stored` with the parts of `other` that it lacks. Both must apply to one model."""
    calibrators = {(c.effort, c.orders): c for c in stored.calibrations}
    for addition in other.calibrations:
        mode = (addition.effort, addition.orders)
        calibrator = calibrators.setdefault(mode, addition)
        if addition.exit_depth != calibrator.exit_depth:
            continue
        # A fit for another form of a stored question would answer in place of the stored fit.
        added_fits = {
            fingerprint: fit
            for fingerprint, fit in addition.questions.items()
            if not (fit.question and calibrator.find_match(fit.question))
        }
        calibrators[mode] = calibrator.model_copy(
            update={
                "general": addition.general | calibrator.general,
                "questions": added_fits | calibrator.questions,
            }
        )
    return stored.model_copy(update={"calibrations": list(calibrators.values())})


def replace_calibrator(
    profile: Profile, calibrator: Calibrator, identity: ModelIdentity
) -> Profile:
    """Return `profile` with `calibrator`, which was fitted on `identity`, as its last entry."""
    previous = profile.find_calibrator(calibrator.effort, calibrator.orders)
    if calibrator == previous:
        identity = profile.identity
    elif profile.depends_on_precision and identity.precision is None:
        # Stored fits stay bound to their precision, which this engine does not report.
        identity = identity.model_copy(update={"numerics": profile.identity.numerics})
    other_calibrators = [c for c in profile.calibrations if c is not previous]
    return Profile(identity=identity, calibrations=[*other_calibrators, calibrator])


def _find_regression(
    stored_fit: QuestionCalibration,
    new_fit: QuestionCalibration | None,
    observations: Sequence[Observation],
) -> str | None:
    """Return why `new_fit`, which was fitted on `observations`, is the weaker one, or None."""
    # Only counts are compared. Choosing by the certified rates would invalidate them.
    if new_fit == stored_fit:
        return None
    if new_fit is None:
        return "this run made no fit for that question"
    if stored_fit.is_model_labelled and not (stored_fit.evidence or new_fit.is_model_labelled):
        return None
    label_count = count_states(
        observation for observation in observations if not observation.is_model_labelled
    )
    if label_count < stored_fit.label_count + _count_held_out_labels(stored_fit):
        return f"this run has only {label_count} distinct states that a person labelled"
    if stored_fit.evidence and not new_fit.evidence:
        return "this run does not certify it (--certify)"
    if (held_out_count := _count_held_out_labels(new_fit)) < _count_held_out_labels(stored_fit):
        return f"this run holds out only {held_out_count} labels"
    return None


def _count_fitted_states(scaling: TemperatureScaling) -> int:
    return len(decode_state_hashes(scaling.state_hashes))


def _count_held_out_labels(fit: QuestionCalibration) -> int:
    return fit.evidence.label_count if fit.evidence else 0


def _describe_fit(fit: QuestionCalibration) -> str:
    certification = f", certified on {fit.evidence.label_count} more" if fit.evidence else ""
    return f"the stored fit for {fit.name} ({fit.label_count} labels{certification})"
