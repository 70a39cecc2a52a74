"""Writes merged checkpoints, full and truncated at the exit, that a stock SGLang server loads."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import PreTrainedModel

from levsgl.calibration.profile import Profile
from levsgl.defaults import read_checkpoint_profile, select_format, select_model
from levsgl.errors import DataError, ModelError
from levsgl.models.checkpoint import (
    PROFILE_FILE_NAME,
    SETTINGS_FILE_NAME,
    CheckpointSettings,
    open_checkpoint,
)
from levsgl.models.device import select_float_dtype
from levsgl.models.weights import load_config, load_weights
from levsgl.prompt.builder import PromptBuilder
from levsgl.training.truncation import check_truncation_support, truncate_model
from levsgl.utils.files import translate_write_errors, write_atomically


def export(
    source: str | Path,
    output_directory: str | Path,
    dtype: str | None = None,
    calibration: str | Path | None = None,
) -> tuple[Path | None, Path]:
    """Write `full` and `low` under `output_directory`, atomically, and return their paths.

    A model without a trained exit is truncated at the exit of the profile `calibration`. It has no
    `full`, which would be the model itself.
    """
    profile = Profile.load(calibration) if calibration else None
    output_directory = Path(output_directory)
    checkpoint = open_checkpoint(*select_model(source, None, [profile], str(source)))
    if output_directory.exists():
        raise DataError(f"{output_directory} exists; choose another --out")
    settings = checkpoint.settings
    is_trained = bool(settings.exit_depth)
    if not (exit_depth := settings.exit_depth or (profile and profile.exit_depth)):
        raise ModelError(
            f"{source} has no trained exit to export; make one with levsgl train, or name a "
            "profile from levsgl calibrate --effort low with --calibration"
        )
    config = load_config(checkpoint)
    check_truncation_support(config, exit_depth)
    prompt_builder = checkpoint.create_prompt_builder(
        settings.format if is_trained else select_format(None, checkpoint, [profile])
    )
    if profile := profile or read_checkpoint_profile(checkpoint):
        profile.check_identity(checkpoint.build_identity(prompt_builder))
    cpu_device = torch.device("cpu")
    model = load_weights(
        checkpoint, select_float_dtype(dtype, cpu_device, config.hidden_size), cpu_device
    )
    parent_directory, prefix = output_directory.parent, f".{output_directory.name}"
    # safetensors and tokenizers do not report a failed write as an OSError.
    with translate_write_errors(output_directory, Exception):
        parent_directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=parent_directory, prefix=prefix) as temporary_directory:
            staging_directory = Path(temporary_directory, "export")
            if is_trained:
                _write_checkpoint(
                    staging_directory / "full", model, prompt_builder, settings, profile
                )
            truncate_model(model, exit_depth)
            _write_checkpoint(
                staging_directory / "low",
                model,
                prompt_builder,
                settings.model_copy(
                    update={"exit_depth": None, "is_untrained_exit": not is_trained}
                ),
                _build_low_exit_profile(profile) if profile and is_trained else None,
            )
            staging_directory.rename(output_directory)
    return output_directory / "full" if is_trained else None, output_directory / "low"


def _build_low_exit_profile(profile: Profile) -> Profile:
    """Return the profile of the truncated model, whose effort "high" is the original's "low"."""
    return Profile(
        identity=profile.identity.model_copy(update={"probe_probabilities": None}),
        calibrations=[
            calibrator.model_copy(update={"effort": "high"})
            for calibrator in profile.calibrations
            if calibrator.effort == "low"
        ],
    )


def _write_checkpoint(
    directory: Path,
    model: PreTrainedModel,
    prompt_builder: PromptBuilder,
    settings: CheckpointSettings,
    profile: Profile | None,
) -> None:
    model.save_pretrained(directory)
    prompt_builder.chat_template.tokenizer.save_pretrained(directory)
    write_atomically(
        directory / SETTINGS_FILE_NAME, settings.model_dump_json(indent=1, by_alias=True)
    )
    if profile and profile.calibrations:
        identity = open_checkpoint(str(directory)).build_identity(prompt_builder)
        inherited_fields = {
            "numerics": profile.identity.numerics,
            "probe_probabilities": profile.identity.probe_probabilities,
        }
        Profile(
            identity=identity.model_copy(update=inherited_fields), calibrations=profile.calibrations
        ).save(directory / PROFILE_FILE_NAME)
