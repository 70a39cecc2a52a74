"""Opens a table in any format. An invalid row does not stop the iteration."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Protocol

from levsgl.data.delimited_text import DelimitedTable
from levsgl.data.header import Header
from levsgl.data.json_records import JsonTable, starts_with_json_object
from levsgl.data.record import InputRecord
from levsgl.data.table_options import Columns, TableOptions, get_column_names
from levsgl.data.text_file import TextFile
from levsgl.errors import DataError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIXES = (".parquet", ".pq")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SIGNATURES = {b"PK\x03\x04": ".xlsx", b"PAR1": ".parquet", b"\x1f\x8b\x08": ".gz"}


class Table(Protocol):
    @property
    def header(self) -> Header | None:
        """None if each row names its own fields."""

    def __iter__(self) -> Iterator[InputRecord]: ...


class RecordReader:
    """An iterable of the `InputRecord`s of a file. It can be iterated several times."""

    def __init__(
        self, path: str | Path, column: Columns = None, options: TableOptions | None = None
    ) -> None:
        """Select the parser of `path`. The first of `column` locates a header below a title."""
        self.path, self.options = Path(path), options or TableOptions()
        if self.path.exists() and not self.path.is_file():
            raise DataError(f"{path} is not a regular file, and must be read more than once")
        try:
            self._file_version = self._get_file_version()
            self.table = self._open_table(next(iter(get_column_names(column)), None))
        except OSError as error:
            raise DataError(f"cannot read {path}: {error.strerror}") from None
        self.header = self.table.header

    def __iter__(self) -> Iterator[InputRecord]:
        return iter(self.table)

    def is_modified(self) -> bool:
        """Return whether the file was written, replaced or removed since this reader opened it."""
        try:
            return self._get_file_version() != self._file_version
        except FileNotFoundError:
            return True

    def _get_file_version(self) -> tuple[int, int, int]:
        status = self.path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _open_table(self, column: str | None) -> Table:
        path, suffix = self.path, self.path.suffix.lower()
        # These two are imported here, because their libraries are slow to import.
        if suffix in _SPREADSHEET_SUFFIXES:
            from levsgl.data.spreadsheet import SpreadsheetTable

            return SpreadsheetTable(path, column, self.options)
        if suffix in PARQUET_SUFFIXES:
            from levsgl.data.parquet import ParquetTable

            return ParquetTable(path)
        with path.open("rb") as binary_file:
            first_bytes = binary_file.read(4)
        for signature, expected_suffix in _SIGNATURES.items():
            if first_bytes.startswith(signature) and suffix != expected_suffix:
                raise DataError(f"{path} is not text; if it is a {expected_suffix} file, rename it")
        file = TextFile(path, self.options.encoding)
        if not (first_lines := list(islice(filter(str.strip, file), 2))):
            raise DataError(f"{path} is empty")
        if "\x00" in first_lines[0]:
            raise DataError(f"{path} is {file.encoding_error}")
        suffix = Path(path.stem).suffix.lower() if suffix == ".gz" else suffix
        if suffix in JSON_SUFFIXES or starts_with_json_object(file):
            return JsonTable(file, has_lines_suffix=suffix != ".json")
        return DelimitedTable(file, column, self.options)
