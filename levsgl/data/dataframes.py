"""Tables in memory: pandas, polars and Arrow frames, and lists of rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import narwhals as nw
from pydantic import BaseModel

from levsgl.data.header import Header, name_columns
from levsgl.data.record import InputRecord
from levsgl.errors import DataError

_BATCH_SIZE = 4096
_NARWHALS_TYPES = {bool: nw.Boolean, int: nw.Int64, float: nw.Float64, str: nw.String}
# The NumPy types, which narwhals would choose, turn a missing bool into False.
_PANDAS_TYPES = {bool: "boolean", int: "Int64", float: "Float64", str: "string"}


class MemoryTable:
    def __init__(self, source: object) -> None:
        self.header: Header | None = None
        self._frame: nw.DataFrame[Any] | None = None
        try:
            frame = nw.from_native(source, pass_through=True)
        except nw.exceptions.DuplicateError:
            raise DataError("the frame has two columns of the same name; rename one") from None
        if isinstance(frame, nw.DataFrame):
            self._frame, self.header = frame, name_columns(list(map(str, frame.columns)))
        elif isinstance(frame, nw.LazyFrame):
            raise DataError("a lazy frame has no rows yet; call its collect method first")
        elif isinstance(source, Iterable) and not isinstance(source, str | bytes | Mapping):
            self._rows = [_convert_to_fields(row) for row in source]
        else:
            raise DataError(f"expected a dataframe or a list of rows, not {type(source).__name__}")

    def __len__(self) -> int:
        return len(self._rows if self._frame is None else self._frame)

    def __iter__(self) -> Iterator[InputRecord]:
        for row_number, fields in enumerate(self._iter_fields(), 1):
            yield InputRecord(row_number, fields)

    def _iter_fields(self) -> Iterator[dict[str, Any]]:
        if self._frame is None or self.header is None:
            yield from ({str(key): value for key, value in row.items()} for row in self._rows)
            return
        for start in range(0, len(self._frame), _BATCH_SIZE):
            # By column, because pandas marks a missing value differently in each type.
            columns = [
                [
                    None if is_null else value
                    for value, is_null in zip(x.to_list(), x.is_null().to_list(), strict=True)
                ]
                for x in self._frame[start : start + _BATCH_SIZE].iter_columns()
            ]
            for row in zip(*columns, strict=True):
                yield dict(zip(self.header.names, row, strict=True))

    def append_columns(
        self, column_types: Mapping[str, type], rows: Sequence[Sequence[object]]
    ) -> Any:
        """Return a copy of the source, of the same kind, with one of `rows` after each row."""
        if self._frame is None:
            return [
                {**fields, **dict(zip(column_types, row, strict=True))}
                for fields, row in zip(self._rows, rows, strict=True)
            ]
        columns = [
            (name, [row[index] for row in rows], kind)
            for index, (name, kind) in enumerate(column_types.items())
        ]
        backend = self._frame.implementation
        if backend.is_pandas():
            pandas, frame = backend.to_native_namespace(), self._frame.to_native()
            arrays = {name: pandas.array(x, _PANDAS_TYPES[kind]) for name, x, kind in columns}
            result = pandas.concat([frame, pandas.DataFrame(arrays, frame.index)], axis=1)
            result.attrs = frame.attrs
            return result
        return self._frame.with_columns(
            nw.new_series(name, values, _NARWHALS_TYPES[kind](), backend=backend)
            for name, values, kind in columns
        ).to_native()


def _convert_to_fields(row: object) -> Mapping[Any, Any]:
    if isinstance(row, BaseModel):
        return dict(row)
    return row if isinstance(row, Mapping) else {"state": row}
