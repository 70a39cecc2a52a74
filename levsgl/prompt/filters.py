"""The Jinja filters with which a prompt format writes JSON values."""

import json
import re
from collections.abc import Iterator
from functools import partial

_MIN_INDEXED_LENGTH = 8
_LEVEL_NUMBER_PATTERN = re.compile(r"\A\s*-?\d+\s*:\s*")


def format_as_text(value: object) -> str:
    """Return a string unchanged, a dict as `key: value` lines, and any other value as JSON."""
    if isinstance(value, dict):
        return "\n".join(f"{key}: {format_as_line(item)}" for key, item in value.items()) or "{}"
    return format_as_line(value)


def format_as_line(value: object, separators: tuple[str, str] | None = None) -> str:
    """Return a string unchanged, and any other value as JSON with `separators`."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=separators)


def format_as_outline(value: object) -> str:
    """Return a string unchanged, and any other value as indented lines, as llm2jev writes them."""
    return value if isinstance(value, str) else "\n".join(_iter_outline_lines(value, ""))


def _iter_outline_lines(value: object, indent: str) -> Iterator[str]:
    if isinstance(value, str):
        yield from (indent + line for line in value.splitlines() or [""])
    elif not isinstance(value, dict | list):
        yield f"{indent}{value}"
    elif not value:
        yield ""
    elif isinstance(value, dict):
        for key, item in value.items():
            if isinstance(item, dict | list) or (isinstance(item, str) and "\n" in item):
                yield f"{indent}{key}:"
                yield from _iter_outline_lines(item, indent + "  ")
            else:
                yield f"{indent}{key}: {item}"
    else:
        for item in value:
            lines = list(_iter_outline_lines(item, indent + "  "))
            is_inline = len(lines) == 1 and "\n" not in lines[0]
            yield from [f"{indent}- {lines[0].strip()}"] if is_inline else [f"{indent}-", *lines]


def add_array_indexes(value: object) -> object:
    """Return `value` with an `_index` in each element of its long arrays, at any depth."""
    if isinstance(value, dict):
        return {key: add_array_indexes(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    items = list(map(add_array_indexes, value))
    if len(items) < _MIN_INDEXED_LENGTH:
        return items
    return [
        {"_index": index} | (item if isinstance(item, dict) else {"value": item})
        for index, item in enumerate(items)
    ]


FILTERS = {
    "text": format_as_text,
    "line": format_as_line,
    "compact": partial(format_as_line, separators=(",", ":")),
    "outline": format_as_outline,
    "indexed": add_array_indexes,
    "unnumbered": partial(_LEVEL_NUMBER_PATTERN.sub, ""),
    "json": lambda value, sort_keys=False: json.dumps(
        value, ensure_ascii=False, sort_keys=sort_keys
    ),
}
