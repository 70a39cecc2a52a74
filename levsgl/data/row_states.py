"""Splits a row into its state and its labels, so that a label never reaches the model."""

import re
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from levsgl.data.cells import format_cell
from levsgl.data.header import Header
from levsgl.data.provenance import PROBABILITY_SUFFIX, SAMPLE_COLUMN, remove_collision_suffixes
from levsgl.data.record import InputRecord, get_key_index, normalize_name
from levsgl.data.table_options import Columns, get_column_names
from levsgl.errors import DataError, RequestError
from levsgl.protocol.json_conversion import convert_to_json
from levsgl.protocol.request import Content
from levsgl.utils.json_parsing import parse_json

_ANSWER_SUFFIX_PATTERN = re.compile(
    r"\.(probability|score|abstain|set|reviewed|suggestion( probability)?|p .*)", re.DOTALL
)
TEXT_STATE_COLUMN, JSON_STATE_COLUMN = "state.text", "state.json"
"""Where `levsgl review` writes the state of a row of JSON."""


class StateExtractor:
    def __init__(self, columns: Columns, question_names: Iterable[str]) -> None:
        self.columns = get_column_names(columns)
        self._question_names = frozenset(map(normalize_name, question_names))

    def check_columns(self, source: object, names: Collection[str], header: Header | None) -> None:
        """Raise `DataError` unless each state column is exactly one of the table's `names`."""
        for name in header.repeated_names if header else ():
            if normalize_name(name) in {*map(normalize_name, self.columns), *self._question_names}:
                raise DataError(f"{source} has two columns named {name!r}; rename one")
        normalized_names = set(map(normalize_name, names))
        for column in () if {TEXT_STATE_COLUMN, JSON_STATE_COLUMN} & set(names) else self.columns:
            if normalize_name(column) not in normalized_names:
                raise DataError(
                    f"{source} has no field {column!r}; it has: {', '.join(names)[:300]}"
                )

    def find_label_columns(self, keys: Iterable[str]) -> frozenset[str]:
        """Return those of `keys` that hold labels, or that `levsgl batch` added."""
        return _find_label_columns(tuple(keys), self._question_names)

    def get_state(self, record: InputRecord) -> Content:
        """Return the named columns, else a task row's `state`, else the row without its labels."""
        fields = record.fields
        if record.error:
            raise RequestError(record.error)
        is_review_row = SAMPLE_COLUMN in fields
        if is_review_row and fields.get(JSON_STATE_COLUMN):
            try:
                return _get_field_state({"state": parse_json(fields[JSON_STATE_COLUMN])}, "state")
            except (ValueError, TypeError):
                raise RequestError(f"{JSON_STATE_COLUMN!r} is not valid JSON") from None
        if is_review_row and TEXT_STATE_COLUMN in fields:
            return _get_field_state(fields, TEXT_STATE_COLUMN)
        has_labels_field = isinstance(fields.get("labels"), dict)
        is_task_row = has_labels_field or isinstance(fields.get("questions"), dict)
        if self.columns:
            index = get_key_index(tuple(fields))
            keys = {column: index.find_key(column) for column in self.columns}
            if missing_column := next((c for c, key in keys.items() if key is None), None):
                if is_task_row and "state" in fields:
                    return _get_field_state(fields, "state")
                raise RequestError(f"there is no field {missing_column!r}")
            if len(keys) == 1:
                return _get_field_state(fields, str(*keys.values()))
            return _build_state({column: fields[str(key)] for column, key in keys.items()})
        if "state" in fields and (is_task_row or len(fields) == 1):
            return _get_field_state(fields, "state")
        if isinstance(fields.get("questions"), dict):
            raise RequestError("'state' is missing; name the field that holds it with --column")
        excluded_keys = self.find_label_columns(fields) | (
            {"labels"} if has_labels_field else set()
        )
        return _build_state({key: fields[key] for key in fields if key not in excluded_keys})


def describe_missing_labels(name: str, keys: Iterable[str]) -> str:
    """Return a notice that none of `keys` labels the question `name`."""
    keys_by_name = {normalize_name(key): key for key in keys}
    matches = get_close_matches(normalize_name(name), keys_by_name, 1, 0.7)
    hint = f"; is {keys_by_name[matches[0]]!r} misspelt?" if matches else ""
    return f"no column labels {name!r}{hint}"


@lru_cache(maxsize=256)
def _find_label_columns(keys: tuple[str, ...], question_names: frozenset[str]) -> frozenset[str]:
    names = {key: remove_collision_suffixes(normalize_name(key)) for key in keys}
    answer_keys = {
        key
        for key, name in names.items()
        if any(
            name[:index] in question_names and _ANSWER_SUFFIX_PATTERN.fullmatch(name, index)
            for index, character in enumerate(name)
            if character == "."
        )
    }
    label_keys = {
        key for key, name in names.items() if name in question_names or name == SAMPLE_COLUMN
    }
    is_batch_output = any(names[key].endswith(PROBABILITY_SUFFIX) for key in answer_keys)
    # Each run adds an error column. If one has a collision suffix, the plain one is the input's.
    error_keys = [key for key, name in names.items() if name == "error" and is_batch_output]
    return frozenset(label_keys | answer_keys | set(error_keys[len(error_keys) > 1 :]))


def _get_field_state(fields: Mapping[str, Any], key: str) -> Content:
    value = convert_to_json(fields[key])
    if isinstance(value, dict | list):
        return value
    if not (text := format_cell(value).replace("\r\n", "\n").strip()):
        raise RequestError(f"{key!r} is empty")
    return text


def _build_state(fields: Mapping[str, Any]) -> Content:
    state: dict[str, Any] = convert_to_json(fields)
    if not any(format_cell(value).strip() for value in state.values()):
        raise RequestError("the state is empty; name its column with --column")
    return state
