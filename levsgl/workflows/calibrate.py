"""`levsgl.calibrate`: fits a profile on labelled items."""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.fitting import (
    apply_calibrator,
    cross_validate_calibrator,
    fit_calibrator,
    group_by_fingerprint,
)
from levsgl.calibration.head_fitting import MIN_HEAD_STATE_COUNT
from levsgl.calibration.observation import Observation
from levsgl.calibration.profile import Profile
from levsgl.calibration.profile_update import (
    CalibratorUpdate,
    merge_profiles,
    replace_calibrator,
    update_calibrator,
)
from levsgl.data.tasks import TaskItem
from levsgl.decider import Decider
from levsgl.errors import CalibrationError, DataError
from levsgl.evaluation.calibration_result import CalibrationResult
from levsgl.evaluation.collect import ObservationCollector
from levsgl.evaluation.fitted_forms import unify_question_forms
from levsgl.evaluation.learning_curve import compute_learning_curves
from levsgl.evaluation.report import Report
from levsgl.models.identity import ModelIdentity
from levsgl.models.weights_probe import add_probe_probabilities
from levsgl.protocol.request import Effort
from levsgl.utils.files import lock_file
from levsgl.workflows.exit_planning import (
    create_exit_planner,
    drop_unusable_exit_fits,
    get_stored_calibrator,
)


@dataclass(frozen=True, kw_only=True)
class ProfileUpdateResult(CalibrationResult):
    """Its reports omit each question whose stored fit was kept, which `notes` names."""

    update_notes: tuple[str, ...]

    def notes(self) -> list[str]:
        return [*self.update_notes, *super().notes()]

    def __repr__(self) -> str:
        summary = repr(self.after) if self.after.observations else "no new fit"
        return f"<ProfileUpdateResult {self.profile.id}: {summary}>"


def calibrate(
    decider: Decider,
    items: Sequence[TaskItem],
    *,
    save: str | Path | None = None,
    out: str | Path | None = None,
    replace: bool = False,
    certify: float = 0.0,
    per_question: bool = True,
    effort: Effort = "high",
    orders: int = 1,
    concurrency: int = 16,
) -> ProfileUpdateResult:
    """Update `decider.profile` with fits on `items`, and with `out` the profile in that file.

    A stored fit with more labels, or more held-out labels, than the new one is kept unless
    `replace` is set. Concurrent runs on one `out` all keep their fits.
    `certify` is the fraction of states held out of the fit, for `x_max_error` and `x_coverage`.
    """
    uncalibrated_decider = decider.with_profile(None)
    # The probe answers let the profile be checked against a server whose weights cannot be read.
    identity = add_probe_probabilities(decider.identity, uncalibrated_decider)
    path = None if out is None else Path(out).resolve()
    if path and not path.parent.is_dir():
        raise DataError(f"cannot write {out}: there is no directory {path.parent}")

    def get_calibrator(profile: Profile) -> Calibrator:
        return get_stored_calibrator(profile, effort, orders)

    def collect_observations(profile: Profile) -> list[Observation]:
        unified_items = unify_question_forms(items, get_calibrator(profile))
        return collector.collect_observations(
            unified_items, _find_head_fingerprints(unified_items) if can_fit_heads else ()
        )

    def fit_update(depth: int | None) -> tuple[Calibrator, CalibratorUpdate, list[str]]:
        # A question's earlier fit may have used these same labels.
        prior_calibrator = exit_planner.set_exit(
            stored.model_copy(update={"questions": {}}), observations, certify, depth
        )
        fitted, fit_notes = drop_unusable_exit_fits(
            fit_calibrator(
                observations, prior_calibrator, per_question=per_question, certify=certify
            )
        )
        update = update_calibrator(
            stored, fitted, observations, per_question=per_question, replace=replace
        )
        # The stored fits that remain hold only at the stored depth.
        if fitted.exit_depth != stored.exit_depth and any(
            fit is stored.questions.get(key) for key, fit in update.calibrator.questions.items()
        ):
            return fit_update(stored.exit_depth)
        return prior_calibrator, update, fit_notes

    # The model runs outside the lock, so the file may have changed by the time it is held.
    initial_profile, _ = _read_base_profile(path, decider.profile, identity, replace)
    stored_depth = get_calibrator(initial_profile).exit_depth
    exit_planner = create_exit_planner(decider, effort, stored_depth, per_question)
    can_fit_heads = per_question and not decider.engine.hidden_state_error
    # These times are mostly queueing, which a later evaluation would show as latency.
    collector = ObservationCollector(
        uncalibrated_decider, save, effort, orders, concurrency, False, exit_planner.depths
    )
    observations = collect_observations(initial_profile)
    with lock_file(path) if path else nullcontext():
        base_profile, notes = _read_base_profile(path, decider.profile, identity, replace)
        if base_profile != initial_profile:
            observations = collect_observations(base_profile)
        stored = _drop_outdated_fits(get_calibrator(base_profile), observations, decider, notes)
        prior_calibrator, update, fit_notes = fit_update(None)
        held_out_observations = cross_validate_calibrator(
            observations, prior_calibrator, per_question=per_question, certify=certify
        )
        profile = replace_calibrator(base_profile, update.calibrator, identity)
        if path:
            profile.save(path)
    # The reports describe the profile, and so no fit that it does not hold.
    described_observations = [
        o
        for o in held_out_observations
        if o.question.fingerprint() not in update.kept_fingerprints
        and not (update.calibrator.requires_fit and not update.calibrator.find_match(o.question))
    ]
    if per_question and decider.engine.hidden_state_error:
        fit_notes.append(f"No linear head was tried: {decider.engine.hidden_state_error}.")
    layer = prior_calibrator.exit_depth if prior_calibrator.requires_fit else None
    return ProfileUpdateResult(
        profile,
        Report(decider.model, apply_calibrator(Calibrator(), described_observations)),
        Report(decider.model, described_observations),
        compute_learning_curves(observations, layer) if per_question else [],
        update_notes=(*notes, *update.notes, *fit_notes),
    )


def _find_head_fingerprints(items: Sequence[TaskItem]) -> set[str]:
    """Return the questions that have enough labels for a head."""
    counts = Counter(q.fingerprint() for item in items for q in item.questions.values())
    return {fingerprint for fingerprint, count in counts.items() if count >= MIN_HEAD_STATE_COUNT}


def _drop_outdated_fits(
    calibrator: Calibrator, observations: Sequence[Observation], decider: Decider, notes: list[str]
) -> Calibrator:
    """Return `calibrator` without fits on other label codes for the observed questions."""
    fits = dict(calibrator.questions)
    for fingerprint, (observation, *_) in group_by_fingerprint(observations).items():
        if calibrator.is_outdated(observation.question, decider.has_revised_codes):
            name = fits.pop(fingerprint).name
            notes.append(f"Discarded the stored fit of {name!r}, whose label codes have changed.")
    return calibrator.model_copy(update={"questions": fits})


def _read_base_profile(
    path: Path | None, active_profile: Profile | None, identity: ModelIdentity, replace: bool
) -> tuple[Profile, list[str]]:
    """Return the profile to update, and a note if the file at `path` is to be discarded."""
    profile = active_profile or Profile(identity=identity, calibrations=[])
    if not (path and path.exists()):
        return profile, []
    stored_profile = Profile.load(path)
    if not (mismatch := stored_profile.find_mismatch(identity)):
        return merge_profiles(stored_profile, profile), []
    if not replace:
        raise CalibrationError(
            f"{path} was fitted for {mismatch}; choose another --out, or pass --replace "
            "(replace=True) to discard all of its fits"
        )
    return profile, [f"Discarded the stored profile, which was fitted for {mismatch}."]
