"""An output file that can be resumed after a kill at any moment.

`OUT.resume` records the job, and the length and hash of the committed output. It is replaced
atomically after that output reaches the disk. Resuming truncates the output to that length.
"""

import hashlib
import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field, JsonValue

from levsgl.errors import DataError
from levsgl.models.identity import ModelIdentity, find_mismatch
from levsgl.utils.fields import create_optional_field
from levsgl.utils.files import hash_file, read_model, replace_atomically, write_atomically

_COMMIT_INTERVAL_SECONDS = 0.5


class BatchJob(BaseModel):
    """Everything that the output depends on. The field names appear in error messages."""

    input: list[str]
    """The hash and the encoding of the input file."""
    column: str | list[str] | None
    label_columns: list[str] = create_optional_field([])
    """The columns that are left out of a whole row's state."""
    questions: list[list[JsonValue]]
    label_codes: list[str] = create_optional_field([])
    """The questions whose codes differ from those that levsgl 0.1 gave them."""
    model: ModelIdentity
    calibration: str | None
    """A hash of the profile."""
    effort: str
    orders: int
    probabilities: bool = create_optional_field(False)
    has_yes_probability: bool = create_optional_field(False)
    """False for an output that levsgl 0.1 began, whose header has no such column."""


class ResumeRecord(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    version: Literal[1] = 1
    job: BatchJob
    row_count: int = Field(default=0, alias="rows")
    failed_row_count: int = Field(default=0, alias="failed")
    byte_count: int = Field(default=0, alias="size")
    digest: str = hashlib.sha256().hexdigest()
    is_finished: bool = Field(default=False, alias="finished")
    output_digests: list[str] = create_optional_field([])
    """The hashes of the xlsx or Parquet files that were written from the journal."""


class SidecarPaths(NamedTuple):
    record: Path
    lock: Path
    staging: Path
    """The journal of an output that cannot be appended to."""
    previous: Path
    """The journal of the run whose failed rows are being retried."""


def get_sidecar_paths(path: Path) -> SidecarPaths:
    hidden_paths = (path.parent / f".{path.name}.{x}" for x in ("lock", "rows", "previous"))
    return SidecarPaths(path.parent / f"{path.name}.resume", *hidden_paths)


class ResumeJournal:
    def __init__(self, path: Path, overwrite: bool, retry_failed: bool, is_staged: bool) -> None:
        """With `is_staged`, rows go to a hidden file, and `convert_output` writes `path`."""
        self._output_path, self._should_overwrite, self._should_retry = (
            path,
            overwrite,
            retry_failed,
        )
        self._paths = get_sidecar_paths(path)
        self._path = self._paths.staging if is_staged else path
        self._lock = FileLock(self._paths.lock)
        self.kept_payloads: dict[str, Any] = {}
        """The answers that a retry keeps, by the hash of their input row."""
        if (
            path.exists()
            and not (self._paths.record.exists() and self._has_rows())
            and not overwrite
        ):
            raise DataError(f"{path} exists; choose another --out, or pass --overwrite")
        if retry_failed and not self.read_record():
            raise DataError(f"--retry-failed needs an earlier run in {path}, and no --overwrite")

    def _has_rows(self) -> bool:
        return self._path.exists() or self._paths.previous.exists()

    def open(
        self, job: BatchJob, read_payloads: Callable[[Path], Iterable[tuple[str, Any]]]
    ) -> Self:
        """Start `job`, or resume it if the output exists. A retry reads with `read_payloads`."""
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise DataError(f"another run is writing {self._output_path}") from None
        # The first write commits at once, so that the record can recognise its own file.
        self._output_hash, self._last_commit_time = hashlib.sha256(), -math.inf
        try:
            if record := self.read_record():
                self.record = self._resume_record(record, job, read_payloads)
            else:
                self.record = ResumeRecord(job=job)
                for path in {self._paths.previous, self._output_path} - {self._path}:
                    path.unlink(missing_ok=True)
            write_atomically(self._paths.record, self.record.model_dump_json())
            self._file = self._path.open("ab")
            self._file.truncate(self.record.byte_count)
            self._has_committed_output = bool(self.record.byte_count)
        except BaseException:
            self._lock.release()
            raise
        return self

    def read_record(self) -> ResumeRecord | None:
        """Return the stored record, or None if the output starts from the beginning."""
        if self._should_overwrite or not (self._has_rows() and self._paths.record.exists()):
            return None
        record = read_model(ResumeRecord, self._paths.record, "record of a batch run")
        is_deleted = record.is_finished and not self._output_path.exists()
        return None if is_deleted and not self._paths.previous.exists() else record

    def _resume_record(
        self,
        record: ResumeRecord,
        job: BatchJob,
        read_payloads: Callable[[Path], Iterable[tuple[str, Any]]],
    ) -> ResumeRecord:
        previous_path = self._paths.previous
        is_retrying = previous_path.exists() and not (record.is_finished and self._path.exists())
        # A retry matches rows by their content, so the rows that failed may have been corrected.
        self._check_job(record.job, job, is_input_free=self._should_retry and record.is_finished)
        is_converted = self._path != self._output_path and self._output_path.exists()
        if is_converted and hash_file(self._output_path) not in record.output_digests:
            raise self._build_error("it has been edited")
        new_record = ResumeRecord(job=job, output_digests=record.output_digests)
        if is_retrying:
            self.kept_payloads = dict(read_payloads(previous_path))
            if not self._path.exists():
                return new_record
        self._check_rows(record)
        if self._should_retry and not is_retrying:
            if not record.is_finished:
                raise self._build_error("--retry-failed needs a finished run; first run without it")
            self.kept_payloads = dict(read_payloads(self._path))
            self._path.replace(previous_path)
            self._output_hash = hashlib.sha256()
            return new_record
        if record.job.model.is_legacy:
            record.job = job
        return record

    def _check_job(self, stored_job: BatchJob, job: BatchJob, is_input_free: bool) -> None:
        for name in BatchJob.model_fields:
            if name == "model":
                if mismatch := find_mismatch(stored_job.model, job.model):
                    raise self._build_error(f"the model changed: it was written with {mismatch}")
            elif name == "label_codes" and stored_job.label_codes != job.label_codes:
                names = ", ".join(job.label_codes)
                raise self._build_error(
                    f"its answers to {names} used label codes that have changed"
                )
            elif name == "label_columns" and not stored_job.label_columns and job.label_columns:
                raise self._build_error(
                    f"its states included the label column {job.label_columns[0]!r}"
                )
            elif getattr(stored_job, name) != getattr(job, name) and not (
                name == "input" and is_input_free
            ):
                raise self._build_error(f"the {name} changed")

    def _check_rows(self, record: ResumeRecord) -> None:
        with self._path.open("rb") as file:
            while chunk := file.read(min(2**20, record.byte_count - file.tell())):
                self._output_hash.update(chunk)
            has_trailing_bytes = bool(file.read(1))
        if self._output_hash.hexdigest() != record.digest or (
            has_trailing_bytes and (record.is_finished or not record.byte_count)
        ):
            raise self._build_error("it has been edited")

    def convert_output(self, convert: Callable[[Path, Path], None]) -> None:
        """Write the output with `convert`, which takes the journal's path and a temporary one."""
        if self.record.is_finished:
            return
        self._commit_output()
        with replace_atomically(self._output_path) as temporary_path:
            convert(self._path, temporary_path)
            self.record.output_digests.append(hash_file(temporary_path))
            self._commit_output()

    def _build_error(self, reason: str) -> DataError:
        return DataError(
            f"cannot resume {self._output_path}: {reason}; "
            "pass --overwrite to start again, or choose another --out"
        )

    def write(self, output_bytes: bytes, *, row_count: int = 1, is_failed: bool = False) -> None:
        self._file.write(output_bytes)
        self._output_hash.update(output_bytes)
        self.record.byte_count += len(output_bytes)
        self.record.row_count += row_count
        self.record.failed_row_count += is_failed
        if time.monotonic() - self._last_commit_time > _COMMIT_INTERVAL_SECONDS:
            self._commit_output()

    def _commit_output(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self.record.digest = self._output_hash.hexdigest()
        write_atomically(self._paths.record, self.record.model_dump_json())
        self._last_commit_time, self._has_committed_output = time.monotonic(), True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # After an interruption the counts may be half updated; the last commit still holds.
        try:
            if error_type is None:
                self.record.is_finished = True
                self._commit_output()
                self._paths.previous.unlink(missing_ok=True)
        finally:
            # On a full disk, closing fails to flush bytes that no commit includes.
            with suppress(OSError):
                self._file.close()
            if error_type and issubclass(error_type, Exception) and not self._has_committed_output:
                # A record of 0 bytes could not tell these bytes from another program's file.
                with suppress(FileNotFoundError):
                    os.truncate(self._path, 0)
            self._lock.release()
            Path(self._lock.lock_file).unlink(missing_ok=True)
