"""Reading and writing whole files, with errors that name the file."""

import hashlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from levsgl.errors import DataError, LevsglError, get_first_line
from levsgl.utils.json_parsing import parse_json


def read_text(path: str | Path) -> str:
    """Return the UTF-8 text at `path`, or of standard input if `path` is `-`."""
    try:
        file_bytes = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        return file_bytes.decode("utf-8-sig")
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_json(path: str | Path) -> Any:
    """Return the parsed JSON at `path`, or of standard input if `path` is `-`."""
    try:
        return parse_json(read_text(path))
    except ValueError as error:
        name = "standard input" if path == "-" else path
        raise DataError(f"{name} is not valid JSON: {error}") from None


def read_model[Model: BaseModel](schema: type[Model], path: str | Path, description: str) -> Model:
    """Return the JSON at `path` as a `schema`. `description` names the file type in errors."""
    try:
        return schema.model_validate(read_json(path))
    except ValidationError as error:
        first_error = error.errors()[0]
        if first_error["loc"] == ("version",):
            raise DataError(
                f"{path} is a {description} of a newer version; upgrade levsgl"
            ) from None
        field_path = ".".join(map(str, first_error["loc"]))
        raise DataError(
            f"{path} is not a {description}: {field_path}: {first_error['msg']}"
        ) from None


def write_atomically(path: str | Path, content: str | bytes | memoryview) -> None:
    """Write `content` (text as UTF-8) to a temporary file, then rename that file to `path`."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replace_atomically(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path to write, then flush that file and rename it to `path`."""
    path = Path(path)
    temporary_path = path.with_name(f".{path.name}.{threading.get_native_id()}.tmp")
    with translate_write_errors(path):
        try:
            yield temporary_path
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def translate_write_errors(path: Path, error_type: type[Exception] = OSError) -> Iterator[None]:
    """Raise a `DataError` that names `path` in place of an `error_type`."""
    try:
        yield
    except LevsglError:
        raise
    except error_type as error:
        reason = getattr(error, "strerror", None) or get_first_line(error)
        raise DataError(f"cannot write {path}: {reason}") from None


@contextmanager
def lock_file(path: Path, *, blocking: bool = True) -> Iterator[None]:
    """Hold an exclusive lock for updating `path`. The system releases it if the process dies."""
    from filelock import FileLock, Timeout  # Local, because it imports asyncio.

    lock = FileLock(path.with_name(f".{path.name}.lock"))
    with translate_write_errors(path):
        try:
            lock.acquire(blocking=blocking)
        except Timeout:
            raise DataError(f"another run is writing {path}") from None
    try:
        yield
    finally:
        lock.release()
