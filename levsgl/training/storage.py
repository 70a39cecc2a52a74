"""Reads and writes a training run's files, so that a kill or a full disk leaves each one whole."""

import io
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftMixedModel, PeftModel

from levsgl.errors import DataError, get_first_line
from levsgl.models.checkpoint import ADAPTER_CONFIG_FILE_NAME
from levsgl.models.identity import ModelIdentity
from levsgl.utils.files import lock_file, translate_write_errors, write_atomically

STATE_FILE_NAME = "training.pt"
_VERSION = 1
_REQUIRED_STATE_KEYS = frozenset({"job", "weights", "optimizer", "anchor", "costs", "losses"})
_STAGING_DIRECTORY_NAME = ".adapter.partial"


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and raise `DataError` if another run is training into it."""
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    with lock_file(directory / STATE_FILE_NAME, blocking=False):
        # A killed run leaves a temporary file as large as the state.
        for path in directory.glob(f".{STATE_FILE_NAME}.*.tmp"):
            path.unlink()
        yield


def write_state(directory: Path, state: Mapping[str, object]) -> None:
    # torch reports a failed write to a file as an assertion about offsets.
    buffer = io.BytesIO()
    torch.save({"version": _VERSION, **state}, buffer)
    write_atomically(directory / STATE_FILE_NAME, buffer.getbuffer())


def read_state(directory: Path, device: torch.device) -> dict[str, Any]:
    path = directory / STATE_FILE_NAME
    try:
        # torch.load does not verify the archive's checksums.
        with zipfile.ZipFile(path) as archive:
            if member_name := archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum for {member_name}")
        state: dict[str, Any] = torch.load(path, device, weights_only=True)
        version = state["version"]
    except (torch.OutOfMemoryError, PermissionError) as error:
        raise DataError(f"cannot read {path}: {get_first_line(error)}") from None
    except Exception as error:  # Unpickling corrupt data can raise any error.
        raise _build_corruption_error(path, get_first_line(error)) from None
    if version != _VERSION:
        raise DataError(f"{directory} was trained by a newer version; upgrade levsgl")
    if missing_keys := _REQUIRED_STATE_KEYS - state.keys():
        raise _build_corruption_error(path, f"no key {min(missing_keys)!r}")
    return state


def read_identity(state: Mapping[str, Any], model_name: str) -> ModelIdentity:
    """Return the base model's identity in `state`. `model_name` applies if it has no name."""
    if fields := state.get("identity"):
        return ModelIdentity.model_validate(fields)
    # levsgl 0.1 stored only the revision and the prompt format, as part of the job.
    return ModelIdentity(
        model=model_name, revision=state["job"]["model"], format=state["job"]["format"]
    )


def write_adapter(directory: Path, adapter: PeftModel | PeftMixedModel) -> None:
    """Save `adapter` in a staging directory, then replace each of its files atomically."""
    staging_directory = directory / _STAGING_DIRECTORY_NAME
    shutil.rmtree(staging_directory, ignore_errors=True)
    try:
        # safetensors does not report a failed write as an OSError.
        with translate_write_errors(directory, Exception):
            adapter.save_pretrained(str(staging_directory), save_embedding_layers=False)
        # The config is last, because its presence marks the directory as an adapter.
        for path in sorted(
            staging_directory.iterdir(), key=lambda path: path.name == ADAPTER_CONFIG_FILE_NAME
        ):
            destination = directory / path.name
            # The model card may hold the user's edits.
            if path.suffix != ".md" or not destination.exists():
                write_atomically(destination, path.read_bytes())
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _build_corruption_error(path: Path, reason: str) -> DataError:
    return DataError(
        f"cannot resume: {path} is truncated or corrupt ({reason}); "
        "restore it, or train into another --out"
    )
