"""Reads and writes CSV and its relatives."""

import csv
import io
import re
from collections.abc import Iterable, Iterator

from levsgl.data.cells import format_cell
from levsgl.data.dialect import detect_dialect
from levsgl.data.header import get_row_width, parse_header
from levsgl.data.provenance import PROBABILITY_SUFFIX, SAMPLE_COLUMN
from levsgl.data.record import InputRecord
from levsgl.data.table_options import TableOptions
from levsgl.data.text_file import UNDECODABLE_PATTERN, TextFile
from levsgl.errors import DataError
from levsgl.utils.progress import print_progress_message

# Without the byte order mark, Excel does not read a file as UTF-8.
BYTE_ORDER_MARK = "\ufeff".encode()
# Leading apostrophes are included, so that removing one restores any text.
_FORMULA_PATTERN = re.compile(r"'*([\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+([.,]\d+)*|[.,]\d+)([eE][+-]?\d+)?%?")


def escape_cell(value: object) -> str:
    """Return `value` as text, with a leading apostrophe if a spreadsheet would evaluate it."""
    text = format_cell(value)
    return f"'{text}" if _is_formula(text) else text


def _is_formula(text: str) -> bool:
    return bool(_FORMULA_PATTERN.match(text)) and not _NUMBER_PATTERN.fullmatch(text)


def _unescape_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and _is_formula(text[1:]) else text


def encode_csv_row(cells: Iterable[str]) -> bytes:
    buffer = io.StringIO()
    # QUOTE_ALL stops a spreadsheet whose delimiter is a semicolon from splitting a cell.
    csv.writer(buffer, quoting=csv.QUOTE_ALL).writerow(cells)
    return buffer.getvalue().encode()


class DelimitedTable:
    def __init__(self, file: TextFile, column: str | None, options: TableOptions) -> None:
        self._file, self._dialect = file, detect_dialect(file, column, options)
        rows = self._dialect.read_sample(file)
        # levsgl's output keeps these columns when a spreadsheet saves it again.
        self._is_escaped = self._dialect.is_own_format or any(
            cell.casefold().endswith((PROBABILITY_SUFFIX, SAMPLE_COLUMN)) for cell in rows[0][1]
        )
        rows = [(line_number, self._unescape_cells(cells)) for line_number, cells in rows]
        if any(map(UNDECODABLE_PATTERN.search, rows[0][1])) and options.header is True:
            raise DataError(f"{file.path} is {file.encoding_error}")
        self.header = header = parse_header(file.path, rows, column, options.header)
        self._header_cells = next((c for n, c in rows if n == header.line_number), header.names)
        if any(map(UNDECODABLE_PATTERN.search, header.names)):
            raise DataError(f"{file.path} is {file.encoding_error}")
        # Some programs end each data row with a delimiter.
        widths = {len(cells) for n, cells in rows if n > header.line_number}
        data_row_count = sum(line_number > header.line_number for line_number, _ in rows)
        self._max_width, self._has_reported_short_row = len(self._header_cells), False
        if len(widths) == 1 and data_row_count > 1:
            self._max_width = max(self._max_width, *widths)

    def __iter__(self) -> Iterator[InputRecord]:
        names, delimiter = self.header.names, self._dialect.delimiter
        column_count = len(names)
        # Files that were concatenated repeat their header. One cell could as well be data.
        can_repeat_header = column_count > 1 and not self._dialect.is_own_format
        for line_number, cells, error in self._dialect.split_rows(self._file):
            if line_number <= self.header.line_number or (
                can_repeat_header and cells == self._header_cells
            ):
                continue
            cells = self._unescape_cells(cells)
            if match := UNDECODABLE_PATTERN.search("".join(cells)):
                has_nul = match[0] == "\x00"
                cells = [UNDECODABLE_PATTERN.sub("\ufffd", cell) for cell in cells]
                error = (
                    f"a NUL character, or {self._file.encoding_error}"
                    if has_nul
                    else self._file.encoding_error
                )
            if len(cells) > column_count and (
                len(cells) > self._max_width or get_row_width(cells) > column_count
            ):
                error = (
                    error
                    or f"{len(cells)} cells for {column_count} columns; is a delimiter unquoted?"
                )
                cells = [*cells[: column_count - 1], delimiter.join(cells[column_count - 1 :])]
            if len(cells) < column_count and not (error or self._has_reported_short_row):
                self._has_reported_short_row = True
                print_progress_message(
                    f"{self._file.path}, line {line_number}: {len(cells)} cells for {column_count} "
                    "columns, so the rest are read as empty; is a line break unquoted?"
                )
            cells += [""] * (column_count - len(cells))
            yield InputRecord(line_number, dict(zip(names, cells, strict=False)), error)

    def _unescape_cells(self, cells: list[str]) -> list[str]:
        return list(map(_unescape_cell, cells)) if self._is_escaped else cells
