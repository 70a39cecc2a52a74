"""Checks that a command writes neither a file that it reads, nor one file twice."""

import os
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path

from levsgl.errors import DataError

# By argparse destination. Add each new argument that names a file or a directory to one of these.
_INPUT_ARGUMENTS = {
    "file": "the input file",
    "files": "the input file",
    "request": "the input file",
    "tasks": "the input file",
    "checkpoint": "the checkpoint",
    **{
        name: f"--{name}"
        for name in (
            "questions",
            "against",
            "reuse",
            "labelled",
            "config",
            "calibration",
            "format",
            "eval",
            "text",
            "costs",
            "model",
            "tokenizer",
        )
    },
}
_OUTPUT_ARGUMENTS = {
    name: f"--{name}" for name in ("out", "save", "report", "errors", "differences", "log")
}

# Other files in a model's directory are the user's, and may be outputs.
_CHECKPOINT_FILE_PATTERNS = (
    "*.safetensors",
    "*.bin",
    "*.model",
    "*.index.json",
    "*config.json",
    "*_tokens*.json",
    "chat_template.*",
    "tokenizer.json",
    "vocab.*",
    "merges.txt",
    "levsgl.json",
    "calibration.json",
    "training.pt",
)

type _FileIdentity = tuple[int, int] | str


def check_output_paths(args: Namespace) -> None:
    """Raise `DataError` if an output in `args` is an input or another output, through any link."""
    outputs = list(_iter_paths(args, _OUTPUT_ARGUMENTS))
    if not outputs:
        return
    if args.command == "batch":
        from levsgl.data.resume_journal import get_sidecar_paths

        outputs += [("--out", str(path)) for path in get_sidecar_paths(Path(args.out))]
    inputs = [
        (flag, path, identity)
        for flag, path in [*_iter_paths(args, _INPUT_ARGUMENTS), *_iter_base_model_paths(args)]
        if (identity := _get_inode(path))
    ]
    earlier_outputs: dict[_FileIdentity, tuple[str, str]] = {}
    for flag, path in outputs:
        output_identity = _get_inode(path) or os.path.normcase(os.path.realpath(path))
        for input_flag, input_path, input_identity in inputs:
            is_profile_update = (args.command, flag) == ("calibrate", "--out") and (
                input_flag == "--calibration"
                or (input_flag, Path(input_path).name) == ("--model", "calibration.json")
            )
            if input_identity == output_identity and not is_profile_update:
                raise DataError(
                    f"{flag} {path} would overwrite {input_flag} {input_path}, which this command "
                    f"reads; choose another {flag}"
                )
        other_flag, other_path = earlier_outputs.setdefault(output_identity, (flag, path))
        if (other_flag, other_path) != (flag, path):
            raise DataError(
                f"{other_flag} {other_path} and {flag} {path} are the same file; "
                f"choose another {flag}"
            )


def _iter_paths(args: Namespace, flags: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield the flag and the path of each argument in `flags`, expanding directories."""
    for name, flag in flags.items():
        value = vars(args).get(name)
        for path in value if isinstance(value, list) else [value]:
            if path and isinstance(path, str):  # The --questions of bench are counts.
                yield from ((flag, file_path) for file_path in _expand_checkpoint(path))


def _iter_base_model_paths(args: Namespace) -> Iterator[tuple[str, str]]:
    """Yield the files of the base model, if `--model` is the directory of an adapter."""
    model = vars(args).get("model")
    if model and (config_path := Path(model, "adapter_config.json")).is_file():
        from levsgl.utils.files import read_json

        if base := read_json(config_path).get("base_model_name_or_path"):
            yield from (("the base model", path) for path in _expand_checkpoint(base))


def _expand_checkpoint(path: str) -> list[str]:
    """Return `path` and, if it is a directory, the checkpoint files in it."""
    file_paths = {
        file for pattern in _CHECKPOINT_FILE_PATTERNS for file in Path(path).glob(pattern)
    }
    return [path, *map(str, sorted(file_paths))]


def _get_inode(path: str) -> tuple[int, int] | None:
    """Return the device and inode numbers of `path` (`-`: standard input), or None if absent."""
    try:
        status = os.fstat(0) if path == "-" else Path(path).stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
