"""Converts Python values to plain JSON data, within the limits of a request."""

import dataclasses
import datetime as dt
import math
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import typesafe_sdk
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from levsgl.errors import LimitError, RequestError, TooManyTokensError, UnsupportedError

MAX_NESTING = 64
MAX_TOKENS = 524_288
"""The input token limit of one request, or of one select batch of a program."""
IMAGES_UNSUPPORTED_MESSAGE = (
    "images and box questions are not supported: levsgl reads text and JSON only"
)


def convert_to_json(value: object, depth: int = 0) -> Any:
    """Return `value` as plain JSON data, or raise `RequestError`. `depth` is its nesting level."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, str):
        # A lone surrogate is usually half of an emoji that was truncated.
        if not value.isascii():
            return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return value
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        # A missing cell of a table is NaN in pandas and null in JSON.
        return value if math.isfinite(value) else None
    if depth >= MAX_NESTING:
        raise LimitError(f"JSON is nested deeper than {MAX_NESTING} levels")
    if isinstance(value, Mapping | list | tuple) and len(value) > MAX_TOKENS:
        raise TooManyTokensError(
            f"JSON with {len(value):,} items exceeds the limit of {MAX_TOKENS:,} tokens"
        )
    if isinstance(value, Mapping):
        return {
            convert_to_json(str(key)): convert_to_json(item, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [convert_to_json(item, depth + 1) for item in value]
    return _convert_object(value, depth)


def _convert_object(value: object, depth: int) -> Any:
    if isinstance(value, typesafe_sdk.Asset):
        raise UnsupportedError(IMAGES_UNSUPPORTED_MESSAGE)
    if isinstance(value, BaseModel):
        return convert_to_json(value.model_dump(mode="json"), depth)
    if isinstance(value, dt.date | dt.time):
        return value.isoformat() if value == value else None  # pandas' NaT differs from itself.
    if isinstance(value, Decimal | UUID | PurePath | dt.timedelta):
        return to_jsonable_python(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        return convert_to_json({x.name: getattr(value, x.name) for x in fields}, depth)
    if isinstance(value, set | frozenset):
        # Sorted, because the iteration order of strings changes from one process to the next.
        return sorted(convert_to_json(list(value), depth), key=str)
    if type(value).__module__ == "numpy" and (to_list := getattr(value, "tolist", None)):
        return convert_to_json(to_list(), depth + 1)
    raise RequestError(f"a value of type {type(value).__name__} is not text or JSON")
