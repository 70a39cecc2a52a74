"""Locates and names the header of a grid of cells, for delimited text and spreadsheets alike."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from levsgl.data.provenance import SAMPLE_COLUMN
from levsgl.data.record import normalize_name
from levsgl.errors import DataError
from levsgl.utils.progress import print_progress_message

SAMPLE_ROW_COUNT = 200
_MAX_HEADER_SEARCH_ROWS = 30

type TextRow = tuple[int, list[str]]
"""A non-empty row's line number and cells."""


class Header(NamedTuple):
    line_number: int
    """0 if the table has no header row."""
    names: list[str]
    """Distinct."""
    repeated_names: set[str]
    """The names that several columns had. The later ones are numbered in `names`."""


def find_header_index(rows: Sequence[TextRow], column: str | None) -> int | None:
    """Return the index of the first row that has `column`, or else that is as wide as the data."""
    width_counts = Counter(get_row_width(cells) for _, cells in rows)
    modal_width = max(width_counts, key=lambda width: (width_counts[width], width), default=0)
    for row_index, (_, cells) in enumerate(rows[:_MAX_HEADER_SEARCH_ROWS]):
        if column:
            # A file from `levsgl review` may hold the state under a name of its own.
            if {normalize_name(column), SAMPLE_COLUMN} & set(map(normalize_name, cells)):
                return row_index
        elif get_row_width(cells) >= min(modal_width, 3):
            return row_index
    return None


def get_row_width(cells: Sequence[str]) -> int:
    """Return the cell count without trailing empty cells."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)


def parse_header(
    path: Path, rows: Sequence[TextRow], column: str | None, header: bool | Sequence[str]
) -> Header:
    """Return the header of a table that starts with `rows`. `header` is that of `TableOptions`."""
    if header is not True:
        width = max(get_row_width(cells) for _, cells in rows)
        return name_columns(list(header or [""] * width), 0)
    if (index := find_header_index(rows, column)) is None:
        names = ", ".join(rows[find_header_index(rows, None) or 0][1])[:300]
        raise DataError(f"{path} has no column {column!r}; its columns are: {names}")
    line_number, cells = rows[index]
    if column is None and any(map(_is_sentence, cells)):
        raise DataError(
            f"{path}: line {line_number} contains a sentence, so it is not a header; pass "
            "--no-header, or name the text column with --column"
        )
    result = name_columns(cells[: get_row_width(cells)], line_number)
    if column is None:
        print_progress_message(
            f"{path}: line {line_number} is the header, with the columns "
            f"{', '.join(result.names)[:300]}. If it is data, pass --no-header"
        )
    elif index:
        print_progress_message(f"{path}: skipping the lines above the header on line {line_number}")
    return result


def name_columns(cells: Sequence[str], line_number: int = 0) -> Header:
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(cells, 1)]
    original_names, counts = set(names), Counter[str]()
    for index, name in enumerate(names):
        counts[name] += 1
        while counts[name] > 1 and f"{name} ({counts[name]})" in original_names:
            counts[name] += 1
        if counts[name] > 1:
            names[index] = f"{name} ({counts[name]})"
    return Header(line_number, names, {name for name, count in counts.items() if count > 1})


def _is_sentence(cell: str) -> bool:
    return len(cell.split()) > (3 if cell.rstrip().endswith((".", "!")) else 8)
