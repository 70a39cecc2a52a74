"""Reads JSON Lines, or one JSON document that holds a table."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from levsgl.data.record import InputRecord
from levsgl.data.text_file import UNDECODABLE_PATTERN, TextFile
from levsgl.errors import DataError, RequestError
from levsgl.protocol.json_conversion import convert_to_json
from levsgl.utils.json_parsing import RepeatedKeyError, parse_json


def starts_with_json_object(file: TextFile) -> bool:
    line = next(filter(str.strip, file), "")
    return line.lstrip().startswith("{") and _is_json(line)


class JsonTable:
    header = None
    """Each row names its own fields."""

    def __init__(self, file: TextFile, has_lines_suffix: bool) -> None:
        self._file = file
        self._rows: list[Any] | None = None
        """The rows of a document. JSON Lines is streamed instead."""
        first_line, *next_lines = islice(filter(str.strip, file), 2)
        opening = first_line.strip()
        is_single_value = not next_lines and (opening[0] == "[" or not has_lines_suffix)
        is_multiline_value = opening[0] in "[{" and not _is_json(first_line)
        if not (is_single_value or is_multiline_value):
            return
        text = "".join(file)
        try:
            document = parse_json(text)
        except ValueError as error:
            if opening in ("[", "{") or (opening[0] == "[" and not has_lines_suffix):
                raise DataError(f"{file.path} is not valid JSON: {error}") from None
            return  # JSON Lines whose first row is invalid.
        if UNDECODABLE_PATTERN.search(text):
            raise DataError(f"{file.path} is {file.encoding_error}")
        self._rows = document if isinstance(document, list) else self._get_object_rows(document)

    def _get_object_rows(self, document: Any) -> list[Any]:
        if not isinstance(document, dict) or {"state", "questions"} & document.keys():
            return [document]
        values = list(document.values())
        if values and all(isinstance(value, dict) for value in values):
            if all(key.isdigit() for key in document):  # pandas, with orient="index".
                return values
            if all(key.isdigit() for key in values[0]) and all(
                value.keys() == values[0].keys() for value in values
            ):  # pandas, by default.
                return [
                    {name: column[key] for name, column in document.items()} for key in values[0]
                ]
        if any(isinstance(value, dict | list) for value in values):
            raise DataError(
                f"{self._file.path} is one JSON object, which may be one row or hold several; save "
                "it as an array of objects, or as one line in a .jsonl file if it is one row"
            )
        return [document]

    def __iter__(self) -> Iterator[InputRecord]:
        if self._rows is not None:
            yield from (_build_record(number, row) for number, row in enumerate(self._rows, 1))
            return
        for line_number, line in enumerate(self._file, 1):
            if not line.strip():
                continue
            if UNDECODABLE_PATTERN.search(line):
                yield InputRecord(line_number, {}, self._file.encoding_error)
                continue
            try:
                yield _build_record(line_number, parse_json(line))
            except RepeatedKeyError as error:
                yield InputRecord(line_number, {}, str(error))
            except ValueError as error:
                yield InputRecord(line_number, {}, f"not JSON: {getattr(error, 'msg', error)}")


def _is_json(text: str) -> bool:
    try:
        parse_json(text)
    except ValueError as error:
        return isinstance(error, RepeatedKeyError)
    return True


def _build_record(line_number: int, value: object) -> InputRecord:
    try:
        fields = convert_to_json(value if isinstance(value, dict) else {"state": value})
    except RequestError as error:
        return InputRecord(line_number, {}, str(error))
    return InputRecord(line_number, fields)
