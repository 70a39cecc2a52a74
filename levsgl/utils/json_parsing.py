"""Parses JSON without losing data: long integers stay exact, and a repeated key is an error."""

import json
from collections import Counter
from typing import Any


class RepeatedKeyError(ValueError):
    pass


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise RepeatedKeyError(f"the key {key[:80]!r} is repeated in one object")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_build_object)


def parse_json(text: str) -> Any:
    """Return the value in `text`, or raise `ValueError`."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
