"""Selects one delimiter and one quoting rule for a whole file, and splits it into rows."""

import codecs
import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from levsgl.data.header import SAMPLE_ROW_COUNT, TextRow, find_header_index
from levsgl.data.table_options import TableOptions
from levsgl.data.text_file import TextFile
from levsgl.errors import DataError
from levsgl.utils.progress import print_progress_message

# In tie-breaking order: a header cell often contains a comma, and rarely a tab or a semicolon.
_DELIMITERS = "\t;,|"
_SINGLE_COLUMN_DELIMITER = "\x1f"
_MIN_CONSISTENCY = 0.6
_QUOTED_ROW_PATTERN = re.compile(r'"(?:[^"]|"")*+"(?:,"(?:[^"]|"")*+")*\r?\n?')
_EXCEL_DIRECTIVE_PATTERN = re.compile(r"sep=.\s*", re.IGNORECASE)

csv.field_size_limit(32 * 2**20)


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    has_quoting: bool = True
    has_padding: bool = False
    """Whether spaces after a delimiter are layout, and not text."""
    is_own_format: bool = False
    """Whether levsgl wrote it, so that no rule needs a guess."""

    def split_rows(self, lines: Iterable[str]) -> Iterator[tuple[int, list[str], str | None]]:
        """Yield the first line number, the cells and the parse error of each non-empty row.

        After a quoting error, parsing resumes at the next line.
        """
        line_iterator, retry_lines, line_number = iter(lines), deque[str](), 1
        row_lines: list[str] = []

        def iter_lines() -> Iterator[str]:
            while line := retry_lines.popleft() if retry_lines else next(line_iterator, ""):
                row_lines.append(line)
                yield line

        while True:
            try:
                for cells in csv.reader(
                    iter_lines(),
                    delimiter=self.delimiter,
                    quoting=csv.QUOTE_MINIMAL if self.has_quoting else csv.QUOTE_NONE,
                    skipinitialspace=self.has_padding,
                    strict=True,
                ):
                    is_directive = line_number == 1 and _EXCEL_DIRECTIVE_PATTERN.fullmatch(
                        row_lines[0]
                    )
                    if "".join(cells).strip() and not is_directive:
                        yield line_number, cells, None
                    line_number += len(row_lines)
                    row_lines.clear()
                return
            except csv.Error as error:
                yield line_number, [row_lines[0].rstrip("\r\n")], f"invalid quoting ({error})"
                retry_lines.extendleft(reversed(row_lines[1:]))
                row_lines.clear()
                line_number += 1

    def read_sample(self, lines: Iterable[str]) -> list[TextRow]:
        rows = islice(self.split_rows(lines), SAMPLE_ROW_COUNT)
        return [(line_number, cells) for line_number, cells, _ in rows]


def detect_dialect(file: TextFile, column: str | None, options: TableOptions) -> Dialect:
    """Raise `DataError` if the quoting of `file` can be read in two ways."""
    has_quoting = options.quoting != "none"
    if has_quoting and not options.delimiter and _is_own_format(file):
        return Dialect(",", is_own_format=True)
    column = column if options.header is True else None
    candidates = [
        Dialect(delimiter, has_quoting, has_padding=True)
        for delimiter in options.delimiter or _DELIMITERS + _SINGLE_COLUMN_DELIMITER
    ]
    ranks = {candidate: _rank_dialect(candidate, file, column) for candidate in candidates}
    dialect = max(candidates, key=ranks.__getitem__)
    if column and not ranks[dialect][0]:  # So that the error lists the right columns.
        dialect = max(candidates, key=lambda candidate: _rank_dialect(candidate, file, None))
    rows = replace(dialect, has_padding=False).read_sample(file)
    if not rows:
        raise DataError(f"{file.path} is empty")
    header_line_number, cells = rows[find_header_index(rows, column) or 0]
    dialect = replace(dialect, has_padding=_is_padded(cells))
    if options.quoting or not _has_literal_quotes(dialect, file, header_line_number, len(cells)):
        return dialect
    return replace(dialect, has_quoting=False)


def _is_own_format(file: TextFile) -> bool:
    """Return whether `file` starts as levsgl's CSV does: a byte order mark, and quoted cells."""
    with file.path.open("rb") as binary_file:
        has_byte_order_mark = binary_file.read(4) == codecs.BOM_UTF8 + b'"'
    if not (has_byte_order_mark and _QUOTED_ROW_PATTERN.fullmatch(next(iter(file)))):
        return False
    rows = list(islice(Dialect(",").split_rows(file), SAMPLE_ROW_COUNT))
    return len({len(cells) for _, cells, _ in rows}) == 1


def _is_padded(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _rank_dialect(
    dialect: Dialect, file: TextFile, column: str | None
) -> tuple[int, float, int, int]:
    """Return a sort key: 0 if it finds no header, 1 for one column, or 2; then its fit."""
    rows = dialect.read_sample(file)
    if (index := find_header_index(rows, column)) is None:
        return 0, 0, 0, 0
    line_number, cells = rows[index]
    cell_counts = [len(row_cells) for _, row_cells in rows[index:]]
    consistency = cell_counts.count(len(cells)) / len(cell_counts)
    if dialect.delimiter == _SINGLE_COLUMN_DELIMITER:
        return 1, consistency, 0, 0
    if len(cells) == 1 or (index and consistency <= _MIN_CONSISTENCY):
        return 0, 0, 0, 0
    if index and not column and len(rows[index - 1][1]) == 1:
        # The cell above is the header of a single column whose texts contain the delimiter.
        previous_line_number, [previous_cell] = rows[index - 1]
        is_word_above = previous_line_number == line_number - 1 and len(previous_cell.split()) == 1
        is_prose = f"{dialect.delimiter} " in next(islice(file, line_number - 1, None))
        if is_word_above or is_prose:
            return 0, 0, 0, 0
    return 2, consistency, -index, len(cells)


def _has_literal_quotes(
    dialect: Dialect, file: TextFile, header_line_number: int, width: int
) -> bool:
    """Return whether the file's writer did not quote, so that its quotation marks are text."""
    literal_dialect, quoted_cell_count, has_quotes = replace(dialect, has_quoting=False), 0, False
    is_literal_consistent = True
    for line_number, cells, _ in literal_dialect.split_rows(file):
        if line_number >= header_line_number:
            is_literal_consistent &= len(cells) == width
            quoted_cells = [cell for cell in cells if cell.startswith('"')]
            has_quotes |= bool(quoted_cells)
            quoted_cell_count += sum(cell[1:].endswith('"') for cell in quoted_cells)
            if line_number == header_line_number and quoted_cells:
                return False
    if not has_quotes:
        return False
    error_count, merged_line_numbers, ambiguous_line_number = 0, [], None
    for line_number, cells, error in dialect.split_rows(file):
        if line_number > header_line_number:
            error_count += bool(error)
            if not error and _is_merged_row(cells, dialect.delimiter, width):
                merged_line_numbers.append(line_number)
            elif not ambiguous_line_number and _has_inner_rows(cells, dialect.delimiter, width):
                ambiguous_line_number = line_number
    # TSV is usually written without quoting.
    error_count += len(merged_line_numbers) * (dialect.delimiter == "\t")
    if is_literal_consistent and error_count and error_count >= quoted_cell_count:
        return True
    if merged_line_numbers:
        raise DataError(
            f"{file.path}, line {merged_line_numbers[0]}: a quoted cell spans lines that each look "
            "like a whole row; pass --quoting none if its quotation marks are text, or "
            "--quoting standard if it is one cell"
        )
    if ambiguous_line_number:
        print_progress_message(
            f"{file.path}, line {ambiguous_line_number}: reading a quoted cell of several lines as "
            "one cell; if each line is a row, pass --quoting none"
        )
    return False


def _is_merged_row(cells: list[str], delimiter: str, width: int) -> bool:
    """Return whether stray quotes in two rows seem to have joined them, and those between."""
    lines = delimiter.join(cells).split("\n")
    return (
        width > 1
        and len(lines) > 1
        and lines[0].count(delimiter) == lines[-1].count(delimiter) == width - 1
        and all(line.count(delimiter) >= width - 1 for line in lines if line.strip())
        # In prose, a space follows a comma.
        and not any(f"{delimiter} " in line for line in (lines[0], lines[-1]))
    )


def _has_inner_rows(cells: list[str], delimiter: str, width: int) -> bool:
    """Return whether each further line of a cell could be a row, though its prose has commas."""
    _, *lines = filter(str.strip, delimiter.join(cells).split("\n"))
    return bool(lines) and all(
        line.count(delimiter) - line.count(f"{delimiter} ") >= width - 1 for line in lines
    )
