"""Encodes the rows of `levsgl batch` for its journal, and reads them back for a retry."""

import csv
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson

from levsgl.data.answer_columns import AnswerColumns
from levsgl.data.delimited_text import BYTE_ORDER_MARK, encode_csv_row, escape_cell
from levsgl.data.reader import PARQUET_SUFFIXES, RecordReader
from levsgl.data.record import InputRecord
from levsgl.data.writer import encode_json_line, write_rows
from levsgl.errors import DataError
from levsgl.protocol.json_conversion import convert_to_json
from levsgl.protocol.request import Content, Question
from levsgl.protocol.response import Answer, get_distribution
from levsgl.utils.json_parsing import parse_json


class RowEncoder(ABC):
    """A row is the input's fields, and a payload that holds the answers or the error."""

    header = b""

    @abstractmethod
    def build_payload(self, state: Content, answers: Mapping[str, Answer]) -> Any: ...

    @abstractmethod
    def build_error_payload(self, error: str) -> Any: ...

    @abstractmethod
    def encode_row(self, record: InputRecord, payload: Any) -> bytes: ...

    def hash_input(self, record: InputRecord) -> str:
        return _hash_value(convert_to_json(record.fields))

    @abstractmethod
    def read_payloads(self, path: Path) -> Iterator[tuple[str, Any]]:
        """Yield the `hash_input` and the payload of each answered row of the journal at `path`."""


class JsonLinesEncoder(RowEncoder):
    """Each line is a task row, with the answers as its soft labels."""

    def __init__(self, questions: Mapping[str, Question]) -> None:
        self._questions = questions
        self._wire_questions = {name: question.wire() for name, question in questions.items()}

    def build_payload(self, state: Content, answers: Mapping[str, Answer]) -> Any:
        labels = {
            name: dict(
                zip(question.options, get_distribution(answers[name], question), strict=True)
            )
            for name, question in self._questions.items()
        }
        wire_answers = {name: answers[name].model_dump(mode="json") for name in self._questions}
        return {
            "state": state,
            "questions": self._wire_questions,
            "labels": labels,
            "answers": wire_answers,
        }

    def build_error_payload(self, error: str) -> Any:
        return {"labels": {}, "error": error}

    def encode_row(self, record: InputRecord, payload: Any) -> bytes:
        fields = convert_to_json(record.fields)
        return encode_json_line(
            {"id": fields.get("id", record.line_number), "input": fields, **payload}
        )

    def read_payloads(self, path: Path) -> Iterator[tuple[str, Any]]:
        with path.open(encoding="utf-8", newline="\n") as file:
            for row in map(parse_json, file):
                if "error" not in row:
                    payload = {key: row[key] for key in ("state", "questions", "labels", "answers")}
                    yield _hash_value(row["input"]), payload | {"questions": self._wire_questions}


class _CellEncoder(RowEncoder):
    def __init__(self, input_columns: Sequence[str], answer_columns: AnswerColumns) -> None:
        self._input_columns, self._answer_columns = input_columns, answer_columns
        self._columns = [*input_columns, *answer_columns.types]

    def build_payload(self, state: Content, answers: Mapping[str, Answer]) -> Any:
        return self._answer_columns.build_cells(answers)

    def build_error_payload(self, error: str) -> Any:
        return self._answer_columns.build_error_cells(error)


class CsvEncoder(_CellEncoder):
    def __init__(self, input_columns: Sequence[str], answer_columns: AnswerColumns) -> None:
        super().__init__(input_columns, answer_columns)
        self._header_cells = list(map(escape_cell, self._columns))
        self.header = BYTE_ORDER_MARK + encode_csv_row(self._header_cells)

    def build_payload(self, state: Content, answers: Mapping[str, Answer]) -> Any:
        return list(map(escape_cell, super().build_payload(state, answers)))

    def build_error_payload(self, error: str) -> Any:
        return list(map(escape_cell, super().build_error_payload(error)))

    def encode_row(self, record: InputRecord, payload: Any) -> bytes:
        return encode_csv_row([*self._get_input_cells(record), *payload])

    def hash_input(self, record: InputRecord) -> str:
        return _hash_value(self._get_input_cells(record))

    def read_payloads(self, path: Path) -> Iterator[tuple[str, Any]]:
        width = len(self._input_columns)
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(file)
            if next(rows, self._header_cells) != self._header_cells:
                raise DataError("cannot retry: the input's columns have changed; pass --overwrite")
            yield from ((_hash_value(row[:width]), row[width:]) for row in rows if not row[-1])

    def _get_input_cells(self, record: InputRecord) -> list[str]:
        return [escape_cell(record.fields.get(column)) for column in self._input_columns]


class StagingEncoder(_CellEncoder):
    """For formats that cannot be appended to. The journal holds only the answers."""

    def encode_row(self, record: InputRecord, payload: Any) -> bytes:
        return orjson.dumps([self.hash_input(record), payload], option=orjson.OPT_APPEND_NEWLINE)

    def read_payloads(self, path: Path) -> Iterator[tuple[str, Any]]:
        return ((key, cells) for key, cells in _read_lines(path) if not cells[-1])

    def write_output(
        self, reader: RecordReader, journal_path: Path, path: Path, suffix: str
    ) -> None:
        """Write the rows of `reader` and their answers to `path`, in the format `suffix`."""
        write_with_columns = getattr(reader.table, "write_with_columns", None)
        if write_with_columns and suffix in PARQUET_SUFFIXES:
            answer_rows = (cells for _, cells in _read_lines(journal_path))
            write_with_columns(path, self._answer_columns.types, answer_rows)
            return

        def iter_rows() -> Iterator[list[object]]:
            for record, (_, cells) in zip(reader, _read_lines(journal_path), strict=True):
                yield [*map(record.fields.get, self._input_columns), *cells]

        write_rows(path, suffix, self._columns, iter_rows)


def _read_lines(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        yield from map(orjson.loads, file)


def _hash_value(value: object) -> str:
    return hashlib.blake2b(encode_json_line(value), digest_size=16).hexdigest()
