"""The model, prompt format, precision and profile that apply where the caller names none.

Stored work comes first, so that it goes on unchanged when a release changes a default.
"""

import logging
from collections.abc import Sequence
from pathlib import Path

from levsgl.calibration.calibrator import Calibrator, TemperatureScaling
from levsgl.calibration.profile import Profile, find_shipped_profile, read_shipped_profiles
from levsgl.models.checkpoint import Checkpoint
from levsgl.models.identity import ModelIdentity
from levsgl.prompt.format import PromptFormat, find_builtin_format, find_format_version, load_format

CPU_MODEL = "HuggingFaceTB/SmolLM3-3B"
GPU_MODEL = "Qwen/Qwen3.5-4B"
# Training holds the weights in float32, which for `CPU_MODEL` is 12 GB.
CPU_TRAINING_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# The shipped calibration profiles apply only to these commits.
DEFAULT_REVISIONS = {
    CPU_MODEL: "fcdab600285a1a9288ed2b08a38e2499bb9cca79",
    CPU_TRAINING_MODEL: "31b70e2e869a7173562077fd711b654946d38674",
}

FormatSource = str | Path | PromptFormat | None
StoredWork = Profile | ModelIdentity | None
"""A profile, or the identity in a saved run, a resume record or a training checkpoint."""

_log = logging.getLogger("levsgl")


def get_default_model(device_type: str) -> str:
    return GPU_MODEL if device_type == "cuda" else CPU_MODEL


def get_default_training_model(device_type: str) -> str:
    return GPU_MODEL if device_type == "cuda" else CPU_TRAINING_MODEL


def select_model(
    model: str | Path | None,
    revision: str | None,
    stored_works: Sequence[StoredWork],
    default_model: str,
) -> tuple[str, str | None]:
    """Return the name and revision of the model to open."""
    identity = _find_identity(stored_works)
    # An identity has only the last component of a directory's path.
    is_on_hub = identity and "/" in identity.model and identity.is_verified and identity.revision
    if identity and is_on_hub and model in (None, identity.model):
        return identity.model, revision or identity.revision
    if model:
        return str(model), revision
    return str(default_model), revision or DEFAULT_REVISIONS.get(default_model)


def filter_stored_works(
    stored_works: Sequence[StoredWork], checkpoint: Checkpoint
) -> list[StoredWork]:
    """Return those of `stored_works` that are not known to be for other weights."""
    return [
        work
        for work in stored_works
        if (identity := _find_identity([work])) and identity.revision in (None, checkpoint.revision)
    ]


def select_format(
    source: FormatSource, checkpoint: Checkpoint, stored_works: Sequence[StoredWork]
) -> PromptFormat:
    """Return the format `source`, or without one that of `stored_works` or of `checkpoint`."""
    prompt_format = load_format(source or checkpoint.settings.format)
    identity = _find_identity(stored_works)
    if not (identity or source):
        shipped_identities = (profile.identity for profile in read_shipped_profiles())
        identity = next((x for x in shipped_identities if x.revision == checkpoint.revision), None)
    if not identity or identity.format == prompt_format.identity:
        return prompt_format
    if source:
        return find_format_version(prompt_format, identity.format) or prompt_format
    return find_builtin_format(identity.format) or prompt_format


def find_numerics_identity(stored_works: Sequence[StoredWork]) -> ModelIdentity | None:
    """Return the identity of the first of `stored_works` that holds only in its own precision."""
    return _find_identity(
        [
            work
            for work in stored_works
            if not isinstance(work, Profile) or work.depends_on_precision
        ]
    )


def _find_identity(stored_works: Sequence[StoredWork]) -> ModelIdentity | None:
    work = next(filter(None, stored_works), None)
    return work.identity if isinstance(work, Profile) else work


def read_checkpoint_profile(checkpoint: Checkpoint) -> Profile | None:
    return Profile.load(checkpoint.profile_path) if checkpoint.profile_path else None


def find_default_profile(checkpoint: Checkpoint, identity: ModelIdentity) -> Profile | None:
    """Return the checkpoint's calibration or a shipped one. Log a warning if neither applies."""
    mismatch = None
    profile = read_checkpoint_profile(checkpoint)
    if profile and not (mismatch := profile.find_mismatch(identity)):
        return profile
    if checkpoint.temperatures and identity.format == checkpoint.settings.format.identity:
        general = {
            question_type: TemperatureScaling.model_validate(fields)
            for question_type, fields in checkpoint.temperatures.items()
        }
        return Profile(identity=identity, calibrations=[Calibrator(general=general)])
    if shipped_profile := find_shipped_profile(identity):
        if mismatch:
            _log.warning(
                "levsgl: using the general calibration for %s: its own profile was fitted for %s",
                identity.model,
                mismatch,
            )
        return shipped_profile
    _log.warning(
        "levsgl: probabilities from %s are uncalibrated%s. To fix that: "
        "levsgl calibrate LABELLED.jsonl --model %s --out profile.json",
        identity.model,
        f": its profile was fitted for {mismatch}" if mismatch else " in this format",
        checkpoint.name,
    )
    return None
