"""Writes a whole table, in the format that the file's suffix names."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from pathlib import Path

from levsgl.data.delimited_text import BYTE_ORDER_MARK, encode_csv_row, escape_cell
from levsgl.data.reader import JSON_SUFFIXES, PARQUET_SUFFIXES
from levsgl.errors import DataError
from levsgl.prompt.filters import format_as_line
from levsgl.protocol.json_conversion import convert_to_json
from levsgl.utils.files import replace_atomically

type RowSource = Callable[[], Iterable[Sequence[object]]]
"""Returns the rows. Parquet reads them twice."""


def check_table_path(path: str | Path, flag: str = "--out") -> None:
    path = Path(path)
    if path.suffix.lower() not in (".csv", ".xlsx", *JSON_SUFFIXES, *PARQUET_SUFFIXES):
        raise DataError(f"{flag} must end in .csv, .jsonl, .xlsx or .parquet, not {path.name!r}")
    if not path.parent.is_dir():
        raise DataError(f"cannot write {path}: there is no directory {path.parent}")


def encode_json_line(fields: object) -> bytes:
    return f"{format_as_line(fields)}\n".encode()


def write_table(path: str | Path, columns: Sequence[str], iter_rows: RowSource) -> None:
    """Replace the file at `path` atomically."""
    check_table_path(path)
    with replace_atomically(path) as temporary_path:
        write_rows(temporary_path, Path(path).suffix.lower(), columns, iter_rows)


def write_rows(path: Path, suffix: str, columns: Sequence[str], iter_rows: RowSource) -> None:
    if suffix == ".xlsx":
        from levsgl.data.spreadsheet import write_xlsx

        write_xlsx(path, chain([columns], iter_rows()))
    elif suffix in PARQUET_SUFFIXES:
        from levsgl.data.parquet import write_parquet

        write_parquet(path, columns, iter_rows)
    elif suffix == ".csv":
        with path.open("wb") as file:
            file.write(BYTE_ORDER_MARK)
            rows = chain([columns], iter_rows())
            file.writelines(encode_csv_row(map(escape_cell, row)) for row in rows)
    else:
        with path.open("wb") as file:
            for row in iter_rows():
                file.write(encode_json_line(convert_to_json(dict(zip(columns, row, strict=True)))))
