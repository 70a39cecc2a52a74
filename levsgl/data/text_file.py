"""A text file, possibly compressed with gzip, that can be read several times."""

import codecs
import gzip
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from levsgl.errors import DataError

UNDECODABLE_PATTERN = re.compile("[\udc80-\udcff\x00]")


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    @property
    def encoding_error(self) -> str:
        name = self.encoding.removesuffix("-sig")
        return f"not {name} text; save it as UTF-8, or name its encoding with --encoding"

    def __iter__(self) -> Iterator[str]:
        """Yield the lines, with undecodable bytes as surrogates, and no byte order mark."""
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise DataError(f"unknown encoding {self.encoding!r}") from None
        open_file = gzip.open if self.path.suffix.lower() == ".gz" else open
        try:
            with open_file(
                self.path, "rt", encoding=self.encoding, errors="surrogateescape", newline=""
            ) as file:
                yield file.readline().removeprefix("\ufeff")
                yield from file
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise DataError(f"cannot read {self.path}: {reason}") from None
        except UnicodeError:
            raise DataError(f"{self.path} is {self.encoding_error}") from None
