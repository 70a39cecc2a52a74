"""The decision log: one JSON line for each answered request, written by a thread of its own."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from queue import SimpleQueue

from levsgl.data.writer import encode_json_line
from levsgl.errors import DataError
from levsgl.protocol.request import Request
from levsgl.protocol.response import Result
from levsgl.utils.files import translate_write_errors
from levsgl.utils.json_parsing import parse_json

_MAX_QUEUED_BYTES = 64 * 2**20
_BACKUP_COUNT = 5
_SCAN_BYTES = 2**20
_LINE_START = b'{"id": "req_'

_logger = logging.getLogger("levsgl.server")


def encode_decision(request_id: str, request: Request, result: Result, seconds: float) -> bytes:
    """Return a task row. A fallback's answers are its labels, so a profile can learn from them."""
    labels = {
        name: result.probabilities[name] for name, x in result.answers.items() if x.x_fallback
    }
    return encode_json_line(
        {
            "id": request_id,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "latency_ms": round(1000 * seconds, 1),
            "state": request.state,
            "questions": {name: question.wire() for name, question in request.questions.items()},
            **request.model_dump(include={"x_effort", "x_orders"}, exclude_defaults=True),
            **result.model_dump(mode="json"),
            "labels": labels,
        }
    )


class DecisionLog:
    def __init__(self, path: Path, max_bytes: int, on_drop: Callable[[], None]) -> None:
        """`on_drop` is called for each line that a slow or full disk loses."""
        self._path, self._max_bytes, self._on_drop = path, max_bytes, on_drop
        self._queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._queued_byte_count, self._lock = 0, threading.Lock()
        with translate_write_errors(path):
            self._descriptor = self._open_file()
        self._thread = threading.Thread(target=self._run_loop, name="levsgl-log", daemon=True)
        self._thread.start()

    def add_line(self, line: bytes) -> None:
        """Queue `line` without blocking."""
        with self._lock:
            if self._queued_byte_count + len(line) > _MAX_QUEUED_BYTES:
                self._on_drop()
                return
            self._queued_byte_count += len(line)
        self._queue.put(line)

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(timeout=10)

    def _run_loop(self) -> None:
        is_failing = False
        while line := self._queue.get():
            try:
                self._write_line(line)
                is_failing = False
            except OSError as error:
                if not is_failing:
                    _logger.error("cannot write %s: %s", self._path, error.strerror)
                is_failing = True
                self._on_drop()
            with self._lock:
                self._queued_byte_count -= len(line)
        os.close(self._descriptor)

    def _write_line(self, line: bytes) -> None:
        status = os.fstat(self._descriptor)
        if not status.st_nlink or 0 < status.st_size > self._max_bytes - len(line):
            self._rotate_files()
        size = os.fstat(self._descriptor).st_size
        try:
            remainder = memoryview(line)
            while remainder:
                remainder = remainder[os.write(self._descriptor, remainder) :]
        except OSError:
            os.ftruncate(self._descriptor, size)
            raise

    def _rotate_files(self) -> None:
        path = self._path
        # The number precedes the suffix, so that other commands still read the file as JSON Lines.
        paths = [path, *(path.with_stem(f"{path.stem}.{i + 1}") for i in range(_BACKUP_COUNT))]
        for index in reversed(range(_BACKUP_COUNT)) if path.exists() else ():
            with suppress(FileNotFoundError):
                paths[index].replace(paths[index + 1])
        previous_descriptor, self._descriptor = self._descriptor, self._open_file()
        os.close(previous_descriptor)

    def _open_file(self) -> int:
        """Open the log for its owner alone, and end a line that a kill left incomplete."""
        if self._path.exists() and not self._path.is_file():
            raise DataError(f"--log must be a regular file, which {self._path} is not")
        descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        self._path.chmod(0o600)
        with os.fdopen(descriptor, "r+b", closefd=False) as file:
            line_start = size = file.seek(0, os.SEEK_END)
            while line_start:
                chunk_start = file.seek(max(0, line_start - _SCAN_BYTES))
                newline_index = file.read(line_start - chunk_start).rfind(b"\n")
                line_start = chunk_start + newline_index + 1
                if newline_index >= 0:
                    break
            file.seek(line_start)
            if line_start < size and _is_torn_line(file.read()):
                file.truncate(line_start)
            elif line_start < size:
                file.write(b"\n")
        return descriptor


def _is_torn_line(line: bytes) -> bool:
    """Return whether `line` is the start of a log line. A person's edit is never removed."""
    try:
        parse_json(line.decode())
    except ValueError:
        return _LINE_START.startswith(line[: len(_LINE_START)])
    return False
