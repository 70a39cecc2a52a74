"""Reads Excel and OpenDocument workbooks, and writes xlsx."""

import datetime as dt
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import xlsxwriter
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from levsgl.data.cells import format_cell
from levsgl.data.header import SAMPLE_ROW_COUNT, TextRow, find_header_index, parse_header
from levsgl.data.record import InputRecord
from levsgl.data.table_options import TableOptions
from levsgl.errors import DataError

_MAX_ROW_COUNT, _MAX_COLUMN_COUNT, _MAX_CELL_LENGTH = 1_048_576, 16_384, 32_767
# Excel shows 15 significant digits, and replaces the rest with zeros.
_MAX_INTEGER = 10**15 - 1
# Earlier dates are shifted by Excel's 29 February 1900.
_MIN_YEAR = 1901
_DATE_FORMATS = {dt.date: "yyyy-mm-dd", dt.datetime: "yyyy-mm-dd hh:mm:ss", dt.time: "hh:mm:ss"}


class SpreadsheetTable:
    def __init__(self, path: Path, column: str | None, options: TableOptions) -> None:
        try:
            with CalamineWorkbook.from_path(path) as workbook:
                self._sheet = _select_sheet(path, workbook, column, options)
        except (CalamineError, OSError) as error:
            raise DataError(f"cannot read {path} as a workbook: {error}") from None
        self.header = parse_header(path, _read_sample(self._sheet), column, options.header)

    def __iter__(self) -> Iterator[InputRecord]:
        names = self.header.names
        for row_number, cells in _iter_rows(self._sheet):
            if row_number > self.header.line_number:
                error = None
                if any(cell != "" for cell in cells[len(names) :]):
                    error = f"a cell to the right of the {len(names)} columns has no header"
                cells += [""] * (len(names) - len(cells))
                yield InputRecord(row_number, dict(zip(names, cells, strict=False)), error)


def _select_sheet(
    path: Path, workbook: CalamineWorkbook, column: str | None, options: TableOptions
) -> CalamineSheet:
    if options.sheet is not None:
        if options.sheet not in workbook.sheet_names:
            names = ", ".join(workbook.sheet_names)
            raise DataError(f"{path} has no sheet {options.sheet!r}; it has: {names}")
        names_to_try = [options.sheet]
    else:
        metadata = workbook.sheets_metadata
        names_to_try = [x.name for x in metadata if x.visible == SheetVisibleEnum.Visible]
    sheets = [s for s in map(workbook.get_sheet_by_name, names_to_try) if _read_sample(s)]
    if not sheets:
        raise DataError(f"{path} is empty")
    sheets = [s for s in sheets if find_header_index(_read_sample(s), column) is not None] or sheets
    if len(sheets) > 1:
        names = ", ".join(sheet.name for sheet in sheets)
        raise DataError(f"{path} has several sheets ({names}); name one with --sheet")
    return sheets[0]


def _iter_rows(sheet: CalamineSheet) -> Iterator[tuple[int, list[Any]]]:
    """Yield the number and the values of each non-empty row."""
    for row_number, row in enumerate(sheet.iter_rows() if sheet.height else (), 1):
        if any(not isinstance(cell, str) or cell.strip() for cell in row):
            yield row_number, list(map(_convert_whole_number, row))


def _convert_whole_number(cell: object) -> object:
    return (
        int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) <= 2**53 else cell
    )


def _read_sample(sheet: CalamineSheet) -> list[TextRow]:
    rows = islice(_iter_rows(sheet), SAMPLE_ROW_COUNT)
    return [(row_number, list(map(format_cell, cells))) for row_number, cells in rows]


def check_xlsx_row(path: Path, row_number: int, cells: Sequence[object]) -> None:
    """Raise `DataError` if xlsx cannot hold `cells` as row `row_number`, counted from 1."""
    limit = None
    if row_number > _MAX_ROW_COUNT:
        limit = f"{_MAX_ROW_COUNT:,} rows"
    elif len(cells) > _MAX_COLUMN_COUNT:
        limit = f"{_MAX_COLUMN_COUNT:,} columns"
    elif any(
        len(format_cell(c)) > _MAX_CELL_LENGTH for c in cells if isinstance(c, str | list | dict)
    ):
        limit = f"{_MAX_CELL_LENGTH:,} characters in a cell"
    if limit:
        raise DataError(
            f"{path.name}, row {row_number}: xlsx holds at most {limit}; write CSV or Parquet"
        )


def write_xlsx(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write `rows`, the header first. A value that Excel would alter is written as text."""
    workbook = xlsxwriter.Workbook(path, {"constant_memory": True})
    sheet = workbook.add_worksheet()
    sheet.freeze_panes(1, 0)
    formats = {kind: workbook.add_format({"num_format": x}) for kind, x in _DATE_FORMATS.items()}
    for row, cells in enumerate(rows):
        check_xlsx_row(path, row + 1, cells)
        for column, value in enumerate(cells):
            if isinstance(value, bool):
                sheet.write_boolean(row, column, value)
            elif _is_exact_number(value):
                sheet.write_number(row, column, value)
            elif _is_exact_date(value):
                kind = next(kind for kind in type(value).__mro__ if kind in formats)
                sheet.write_datetime(row, column, value, formats[kind])
            elif (text := format_cell(value)).startswith("<r>") and text.endswith("</r>"):
                # XlsxWriter would copy such a string into the file as markup.
                sheet.write_rich_string(row, column, text[0], text[1], text[2:])
            elif text:
                sheet.write_string(row, column, text)
    try:
        workbook.close()
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None


def _is_exact_number(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value) and float(f"{value:.16g}") == value  # XlsxWriter's precision.
    return isinstance(value, int) and abs(value) <= _MAX_INTEGER


def _is_exact_date(value: object) -> bool:
    return (
        isinstance(value, dt.date | dt.time)
        and getattr(value, "year", _MIN_YEAR) >= _MIN_YEAR
        and not (getattr(value, "tzinfo", None) or getattr(value, "microsecond", 0))
    )
