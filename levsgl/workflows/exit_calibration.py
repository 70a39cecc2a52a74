"""Calibrates a trained adapter's exits, without losing fits that were added to its profile."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.observation import Observation
from levsgl.calibration.profile import Profile
from levsgl.calibration.state_hashes import decode_state_hashes, hash_state
from levsgl.data.tasks import TaskItem
from levsgl.decider import Decider
from levsgl.errors import CalibrationError
from levsgl.evaluation.calibration_result import CalibrationResult
from levsgl.loading import load
from levsgl.models.checkpoint import PROFILE_FILE_NAME
from levsgl.models.identity import ModelIdentity, find_mismatch
from levsgl.program.exits import EFFORTS
from levsgl.protocol.request import Effort
from levsgl.utils.files import lock_file, translate_write_errors
from levsgl.workflows.calibrate import calibrate


@dataclass
class ExitCalibration:
    fits: dict[Effort, CalibrationResult] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def check_no_added_fits(model_directory: Path, held_out_items: Sequence[TaskItem]) -> None:
    """Raise `CalibrationError` if the profile has a fit that `calibrate_exits` would not redo."""
    path = model_directory / PROFILE_FILE_NAME
    if not path.exists():
        return
    observations = [
        Observation(item.task, name, question, item.state_key, [], item.targets[name], [])
        for item in held_out_items
        for name, question in item.questions.items()
    ]
    for calibrator in Profile.load(path).calibrations:
        if name := next(_find_added_fits(calibrator, observations), None):
            raise CalibrationError(
                f"{path} holds a fit for {name} that was added after training, and further steps "
                "would invalidate it; train a copy of the directory without that file, or pass "
                "--replace (replace=True)"
            )


def calibrate_exits(
    model_directory: Path, held_out_items: Sequence[TaskItem], device: str | None
) -> ExitCalibration:
    """Fit each effort that the directory's profile lacks for the current weights."""
    path, result = model_directory / PROFILE_FILE_NAME, ExitCalibration()
    with load(model_directory, calibration=False, device=device) as decider:
        with lock_file(path.resolve()):
            profile = _load_or_archive_profile(path, decider.identity, result.notes)
        for effort in EFFORTS:
            if profile and profile.find_calibrator(effort, 1):
                result.notes.append(f"Kept the stored calibration of {effort} effort in {path}.")
            else:
                result.fits[effort] = _calibrate_exit(decider, held_out_items, path, effort)
    return result


def _calibrate_exit(
    decider: Decider, items: Sequence[TaskItem], path: Path, effort: Effort
) -> CalibrationResult:
    """Fit the general part, which serves untrained questions, then each question, into `path`."""
    if effort == "auto":  # It takes the general part of "high", which is in `path` by now.
        return calibrate(decider, items, out=path, effort=effort)
    with TemporaryDirectory() as directory:
        run_path = Path(directory, "run.jsonl")
        general_fit = calibrate(decider, items, save=run_path, per_question=False, effort=effort)
        general_decider = decider.with_profile(general_fit.profile)
        return calibrate(general_decider, items, save=run_path, out=path, effort=effort)


def _load_or_archive_profile(
    path: Path, identity: ModelIdentity, notes: list[str]
) -> Profile | None:
    """Return the profile at `path` if it is for these weights. Otherwise rename it."""
    if not path.exists():
        return None
    profile = Profile.load(path)
    if not (mismatch := find_mismatch(profile.identity, identity, "none")):
        return profile
    archive_path = path.with_suffix(f".{profile.id}.json")
    with translate_write_errors(archive_path):
        path.replace(archive_path)
    notes.append(f"Moved {path} to {archive_path.name}: it was fitted for {mismatch}.")
    return None


def _find_added_fits(calibrator: Calibrator, held_out_set: Sequence[Observation]) -> Iterator[str]:
    """Yield a description of each fit that was not made on `held_out_set` by a training run."""
    held_out_hashes = set(map(hash_state, held_out_set))
    row_counts = Counter(o.question.fingerprint() for o in held_out_set)
    if calibrator.orders > 1:
        yield f"{calibrator.orders} option orders"
    for question_type, scaling in calibrator.general.items():
        if decode_state_hashes(scaling.state_hashes) - held_out_hashes:
            yield f"all {question_type} questions"
    for fingerprint, fit in calibrator.questions.items():
        # A fit from levsgl 0.1 records only its number of rows.
        has_other_labels = (
            bool(decode_state_hashes(fit.state_hashes) - held_out_hashes)
            if fit.state_hashes
            else fit.label_count != row_counts[fingerprint]
        )
        if fit.evidence or has_other_labels or fingerprint not in row_counts:
            yield f"question {fit.name!r}"
