"""Settings for a file that is ambiguous without them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

from levsgl.errors import DataError

type Quoting = Literal["standard", "none"]
type Columns = str | Sequence[str] | None
"""The column or columns that hold the state. None means all but the labels."""


class TableKeywords(TypedDict, total=False):
    encoding: str
    header: bool | Sequence[str]
    delimiter: str | None
    quoting: Quoting | None
    sheet: str | None


@dataclass(frozen=True)
class TableOptions:
    encoding: str = "utf-8-sig"
    header: bool | Sequence[str] = True
    """False, or the column names, for a table that has no header row."""
    delimiter: str | None = None
    quoting: Quoting | None = None
    """With "none", a quotation mark is ordinary text."""
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise DataError(f"delimiter must be one character, not {self.delimiter!r}")
        if self.quoting not in (None, "standard", "none"):
            raise DataError(f"quoting must be 'standard' or 'none', not {self.quoting!r}")
        if isinstance(self.header, str):
            raise DataError(f"header must be a bool or a list of names, not {self.header!r}")


def get_column_names(columns: Columns) -> list[str]:
    if isinstance(columns, str | int):  # A frame's columns can be named by numbers.
        return [str(columns)]
    return [] if columns is None else list(map(str, columns))
