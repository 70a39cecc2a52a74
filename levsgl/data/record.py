"""One row of a table, and the lookup of its fields by name."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from levsgl.errors import RequestError


@dataclass(slots=True)
class InputRecord:
    line_number: int
    """The 1-based number of the row's first line, or of the row where a file has no lines."""
    fields: dict[str, Any]
    error: str | None = None
    """The parse error, if the row is invalid."""


def normalize_name(name: str) -> str:
    """Return `name` case-folded, with each run of whitespace or underscores as one space."""
    return " ".join(name.replace("_", " ").split()).casefold()


class KeyIndex:
    """Finds keys by name, whatever their letter case and spacing."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._keys_by_name: defaultdict[str, list[str]] = defaultdict(list)
        for key in keys:
            self._keys_by_name[normalize_name(key)].append(key)

    def find_key(self, name: str) -> str | None:
        """Return `name` or its only variant. Raise `RequestError` if there are several."""
        keys = self._keys_by_name.get(normalize_name(name), [])
        if name in keys:
            return name
        if len(keys) > 1:
            raise RequestError(f"both {keys[0]!r} and {keys[1]!r} match {name!r}; rename one")
        return keys[0] if keys else None


@lru_cache(maxsize=256)
def get_key_index(keys: tuple[str, ...]) -> KeyIndex:
    return KeyIndex(keys)
