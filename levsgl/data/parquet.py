"""Reads and writes Parquet, a batch of rows at a time."""

import base64
import datetime as dt
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import batched, chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from levsgl.data.cells import format_cell
from levsgl.data.header import name_columns
from levsgl.data.record import InputRecord
from levsgl.errors import DataError, get_first_line

_BATCH_SIZE = 4096
_TYPES = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    dt.date: pa.date32(),
    dt.datetime: pa.timestamp("us"),
    dt.time: pa.time64("us"),
}


class ParquetTable:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._open_file() as file:
            self._schema = file.schema_arrow
        self.header = name_columns(self._schema.names)

    def __iter__(self) -> Iterator[InputRecord]:
        with self._open_file() as file:
            rows = chain.from_iterable(
                zip(*map(_read_column, batch.columns), strict=True)
                for batch in file.iter_batches(_BATCH_SIZE)
            )
            for row_number, row in enumerate(rows, 1):
                yield InputRecord(row_number, dict(zip(self.header.names, row, strict=True)))

    def write_with_columns(
        self, path: Path, column_types: Mapping[str, type], rows: Iterable[Sequence[object]]
    ) -> None:
        """Write this table, with its own types, and one of `rows` after each of its rows."""
        schema, rows = self._schema, iter(rows)
        for name, kind in column_types.items():
            schema = schema.append(pa.field(name, _TYPES[kind]))
        with self._open_file() as file, pq.ParquetWriter(path, schema) as writer:
            for batch in file.iter_batches(_BATCH_SIZE):
                arrays = _build_arrays(list(islice(rows, len(batch))), column_types.values())
                writer.write_batch(pa.record_batch([*batch.columns, *arrays], schema=schema))

    @contextmanager
    def _open_file(self) -> Iterator[pq.ParquetFile]:
        try:
            with pq.ParquetFile(self._path) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            reason = get_first_line(error)
            raise DataError(f"cannot read {self._path} as Parquet: {reason}") from None


def _read_column(column: pa.Array) -> list[object]:
    values: list[object] = column.to_pylist()
    return list(map(_encode_bytes, values)) if "binary" in str(column.type) else values


def _encode_bytes(value: object) -> object:
    """Return `value` with any bytes in it as base64, which every other format can hold."""
    if isinstance(value, dict):
        return {key: _encode_bytes(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_encode_bytes, value))
    return base64.b64encode(value).decode() if isinstance(value, bytes) else value


class _LongInteger:
    """The kind of an integer that int64 holds and float64 would round."""


def write_parquet(
    path: Path, columns: Sequence[str], iter_rows: Callable[[], Iterable[Sequence[object]]]
) -> None:
    """Write the rows, in two passes. A column whose values have several types becomes text."""
    kind_sets: list[set[type]] = [set() for _ in columns]
    for row in iter_rows():
        for kind_set, value in zip(kind_sets, row, strict=True):
            if value is not None and value != "":
                kind_set.add(_get_kind(value))
    kinds = [_select_kind(kind_set) for kind_set in kind_sets]
    schema = pa.schema([(name, _TYPES[kind]) for name, kind in zip(columns, kinds, strict=True)])
    with pq.ParquetWriter(path, schema) as writer:
        for rows in batched(iter_rows(), _BATCH_SIZE):
            writer.write_batch(pa.record_batch(_build_arrays(rows, kinds), schema=schema))


def _get_kind(value: object) -> type:
    if type(value) is int and abs(value) > 2**53:
        return _LongInteger if abs(value) < 2**63 else str
    return type(value) if type(value) in _TYPES and not getattr(value, "tzinfo", None) else str


def _select_kind(kinds: set[type]) -> type:
    if kinds == {int, float}:
        return float
    if _LongInteger in kinds:
        return int if kinds <= {int, _LongInteger} else str
    return next(iter(kinds)) if len(kinds) == 1 else str


def _build_arrays(rows: Sequence[Sequence[object]], kinds: Iterable[type]) -> list[pa.Array]:
    def convert_value(value: object, kind: type) -> object:
        if kind is str and value is not None:
            return format_cell(value)
        return None if value == "" else value

    return [
        pa.array([convert_value(row[index], kind) for row in rows], _TYPES[kind])
        for index, kind in enumerate(kinds)
    ]
