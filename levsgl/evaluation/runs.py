"""Saved runs: logprobs and hidden states in an append-only file, so none is computed twice.

The first line holds the format's version and the run's source. Each later line is one answer,
under a hash of its state and question; the file holds none of their text.
"""

import hashlib
import shutil
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import orjson
import platformdirs
from platformdirs.unix import Unix
from pydantic import TypeAdapter, ValidationError

from levsgl.errors import DataError
from levsgl.models.identity import ModelIdentity, find_mismatch
from levsgl.prompt.filters import format_as_line
from levsgl.protocol.layer_output import FINAL_LAYER, LayerOutput, LayerOutputs
from levsgl.protocol.request import Content, Effort, Question
from levsgl.utils.array_encoding import decode_array, encode_array
from levsgl.utils.files import translate_write_errors, write_atomically
from levsgl.utils.hashing import hash_json

RUN_FORMAT_VERSION = 1
CACHE_DIRECTORY = platformdirs.user_cache_path("levsgl", appauthor=False)
# levsgl 0.1 used the Unix location on every platform.
LEGACY_CACHE_DIRECTORY = Unix("levsgl").user_cache_path


@dataclass(frozen=True, slots=True)
class SavedAnswer:
    logprobs: list[float]
    probabilities: list[float]
    """From the latest evaluation, under the calibration that it used."""
    seconds: float
    has_revised_codes: bool = False
    """Whether the question had other label codes than levsgl 0.1 gave it."""


@dataclass(frozen=True, slots=True)
class _Entry:
    """One line after the header."""

    key: str
    reading: SavedAnswer
    layers: tuple[tuple[int, list[float], str | None], ...] = ()
    """Layers that the answer gains, each with its logprobs and its hidden state in base64."""


_ENTRY_ADAPTER = TypeAdapter(_Entry)


@dataclass(frozen=True)
class RunSource:
    """Everything that the logprobs of a run depend on, besides its states and questions."""

    identity: ModelIdentity
    effort: Effort
    orders: int

    def to_dict(self) -> dict[str, object]:
        return self.identity.model_dump() | {"effort": self.effort, "orders": self.orders}

    def find_mismatch(self, current_source: "RunSource") -> str | None:
        if self.effort != current_source.effort:
            return f"effort {self.effort!r}, not {current_source.effort!r}"
        if self.orders != current_source.orders:
            return f"orders {self.orders}, not {current_source.orders}"
        return find_mismatch(self.identity, current_source.identity)


def hash_state_and_question(state: Content, question: Question) -> str:
    return hashlib.sha256(
        format_as_line([state, question.fingerprint()], (",", ":")).encode()
    ).hexdigest()[:32]


def get_default_run_path(source: RunSource) -> Path | None:
    """Return the cache file for `source`, or None unless its weights are verified."""
    if not (source.identity.revision and source.identity.is_verified):
        return None
    fields = source.to_dict() | {"model": None, "probe_probabilities": None}
    return CACHE_DIRECTORY / f"run-{hash_json(fields)}.jsonl"


def migrate_default_run(source: RunSource) -> None:
    """Move the run that levsgl 0.1 cached for `source`, if any, to its default path."""
    path, identity = get_default_run_path(source), source.identity
    if path is None or path.exists():
        return
    legacy_fields = identity.model_dump(include={"model", "revision", "format"}) | {
        "engine": identity.legacy_numerics or identity.numerics,
        "effort": source.effort,
        "orders": source.orders,
    }
    legacy_hash = hashlib.sha256(orjson.dumps(legacy_fields)).hexdigest()[:16]
    if (legacy_path := LEGACY_CACHE_DIRECTORY / f"run-{legacy_hash}.jsonl").exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(legacy_path, path)
        except OSError as error:
            raise DataError(f"cannot move {legacy_path} to {path}: {error.strerror}") from None
        SavedRun(path, source)  # Upgrades the header.


def read_run_source(path: str | Path) -> RunSource:
    """Return a run's source, from its first line alone."""
    try:
        with Path(path).open("rb") as file:
            header = orjson.loads(file.readline())
        if header["levsgl_run"] != RUN_FORMAT_VERSION:
            raise DataError(f"{path} is a run of a newer version; upgrade levsgl")
        fields = dict(header["source"])
        effort, orders = fields.pop("effort"), fields.pop("orders")
        return RunSource(ModelIdentity.model_validate(fields), effort, orders)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise DataError(
            f"{path} is not a saved levsgl run, or its header is truncated; "
            "name another file, or delete this one"
        ) from None


def read_run(path: str | Path) -> tuple[RunSource, dict[str, SavedAnswer]]:
    """Return a run's source and its answers by key."""
    return read_run_source(path), {key: answer for key, answer, _ in _iter_entries(path)}


def _iter_entries(path: str | Path) -> Iterator[tuple[str, SavedAnswer, LayerOutputs]]:
    """Yield the lines after the header. One that a crash truncated is skipped."""
    with Path(path).open("rb") as file:
        for line_number, line in enumerate(islice(file, 1, None), start=2):
            try:
                yield _parse_entry(line)
            except ValueError as error:
                if isinstance(error, ValidationError) and (
                    error.errors()[0]["type"] == "json_invalid"
                ):
                    continue
                raise DataError(
                    f"{path}, line {line_number}: corrupt answer; delete that line"
                ) from None


def _parse_entry(line: bytes) -> tuple[str, SavedAnswer, LayerOutputs]:
    entry = _ENTRY_ADAPTER.validate_json(line)
    answer = entry.reading
    outputs = {
        layer: LayerOutput(logprobs, decode_array(text, np.float16) if text else None)
        for layer, logprobs, text in entry.layers
    }
    rows = (answer.probabilities, *(output.logprobs for output in outputs.values()))
    if not all(0 < len(row) == len(answer.logprobs) for row in rows):
        raise ValueError("the option counts differ")
    return entry.key, answer, outputs


class SavedRun:
    def __init__(
        self, path: str | Path | None, source: RunSource, *, is_read_only: bool = False
    ) -> None:
        """Resume or create the run at `path`. With None, answers are kept in memory only.

        A header from levsgl 0.1 that matches `source` is replaced by the complete one.
        """
        header = orjson.dumps({"levsgl_run": RUN_FORMAT_VERSION, "source": source.to_dict()})
        self.answers: dict[str, SavedAnswer] = {}
        self._outputs: dict[str, LayerOutputs] = {}
        self._path = Path(path) if path else None
        self._lock = threading.Lock()
        if self._path is None:
            return
        with translate_write_errors(self._path):
            if not (is_read_only or self._path.exists()):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                # A partial header would make the file unreadable to every later run.
                write_atomically(self._path.resolve(), header)
                return
        if not (is_read_only or self._path.stat().st_size):
            self._append_bytes(header)
            return
        stored_source = read_run_source(self._path)
        if mismatch := stored_source.find_mismatch(source):
            raise DataError(f"{path} was saved with {mismatch}; name another file")
        for entry in _iter_entries(self._path):
            self._store_answer(*entry)
        if stored_source.identity.is_legacy and stored_source != source and not is_read_only:
            _, newline, lines = self._path.read_bytes().partition(b"\n")
            write_atomically(self._path.resolve(), header + newline + lines)

    def get_outputs(self, key: str) -> LayerOutputs:
        """Return the layers of answer `key`. An endpoint or levsgl 0.1 gives only logprobs."""
        return self._outputs.get(key) or {FINAL_LAYER: LayerOutput(self.answers[key].logprobs)}

    def add_answer(
        self, key: str, answer: SavedAnswer, outputs: LayerOutputs | None = None
    ) -> None:
        """Store `answer`, and add `outputs` to the layers that it has."""
        outputs = outputs or {}
        self._store_answer(key, answer, outputs)
        if self._path:
            layers = tuple(
                (layer, logprobs, None if vector is None else encode_array(vector))
                for layer, (logprobs, vector) in outputs.items()
            )
            self._append_bytes(b"\n" + orjson.dumps(_Entry(key, answer, layers)))

    def _store_answer(self, key: str, answer: SavedAnswer, outputs: LayerOutputs) -> None:
        previous_answer = self.answers.get(key)
        if previous_answer and previous_answer.has_revised_codes == answer.has_revised_codes:
            outputs = self._outputs[key] | outputs
        self._outputs[key], self.answers[key] = outputs, answer

    def _append_bytes(self, record_bytes: bytes) -> None:
        if self._path:
            with translate_write_errors(self._path), self._lock, self._path.open("ab") as file:
                file.write(record_bytes)
