"""Cheap checks of a request's raw JSON, which bound the cost of validating it."""

from collections.abc import Mapping
from typing import Any

from levsgl.errors import LimitError, RequestError, TooManyTokensError, UnsupportedError
from levsgl.protocol.json_conversion import IMAGES_UNSUPPORTED_MESSAGE

MAX_OPTIONS = 255
MAX_LEVELS = 10
MAX_QUESTIONS = 4096
MAX_TOTAL_OPTIONS = 65_536
MAX_ID_LENGTH = 1024
MAX_FIELD_NAMES = 64
"""The distinct field names of a request, and of all its questions together."""

_MAX_OPTIONS_BY_TYPE = {"noul": MAX_OPTIONS, "choice": MAX_OPTIONS, "score": MAX_LEVELS}
_IMAGE_FIELDS = ("assets", "images", "image", "image_url", "image_data")
_IMAGE_PART_TYPES = ("image_url", "input_image", "image-url")
_IMAGE_DATA_KEYS = ("source", "data", "base64", "image")


def check_request_size(body: Mapping[str, Any]) -> None:
    questions = body.get("questions")
    if isinstance(questions, Mapping | list) and len(questions) > MAX_QUESTIONS:
        raise LimitError(f"{len(questions):,} questions; the limit is {MAX_QUESTIONS:,}")
    _check_fields(body, set())
    field_names: set[str] = set()
    entries = list(questions.values()) if isinstance(questions, Mapping) else questions
    for question in entries if isinstance(entries, list) else ():
        if isinstance(question, Mapping):
            _check_fields(question, field_names)
    if not isinstance(questions, Mapping):
        return
    option_count = sum(_count_options(name, question) for name, question in questions.items())
    if option_count > MAX_TOTAL_OPTIONS:
        raise TooManyTokensError(
            f"the questions have {option_count:,} options; the limit is {MAX_TOTAL_OPTIONS:,}"
        )


def _check_fields(fields: Mapping[str, Any], field_names: set[str]) -> None:
    if any(fields.get(name) for name in _IMAGE_FIELDS):
        raise UnsupportedError(IMAGES_UNSUPPORTED_MESSAGE)
    field_names.update(fields)
    if len(field_names) > MAX_FIELD_NAMES:
        raise LimitError(f"{len(field_names):,} field names; the limit is {MAX_FIELD_NAMES}")


def _count_options(name: object, question: object) -> int:
    if name == "":
        raise LimitError("a question id is empty")
    if (length := len(str(name))) > MAX_ID_LENGTH:
        raise LimitError(f"a question id has {length:,} characters; the limit is {MAX_ID_LENGTH:,}")
    if not isinstance(question, Mapping) or not isinstance(kind := question.get("type"), str):
        return 0
    if kind == "box":
        raise UnsupportedError(IMAGES_UNSUPPORTED_MESSAGE)
    if kind not in _MAX_OPTIONS_BY_TYPE:
        raise RequestError(
            f"question {name!r} has the unknown type {kind[:40]!r}; use noul, choice or score"
        )
    criteria = question.get("criteria")
    option_count = len(criteria) if isinstance(criteria, Mapping | list | tuple) else 0
    if option_count > (limit := _MAX_OPTIONS_BY_TYPE[kind]):
        unit = "levels" if kind == "score" else "options"
        raise LimitError(f"question {name!r} has {option_count:,} {unit}; the limit is {limit}")
    return option_count


def check_no_images(data: object) -> None:
    """Raise if the JSON `data` has a data URL of an image, or a chat message's image part."""
    values = [data]
    while values:
        value = values.pop()
        if isinstance(value, list):
            values += value
        elif isinstance(value, dict):
            kind = value.get("type") or value.get("kind")
            if kind in _IMAGE_PART_TYPES or (
                kind == "image" and any(key in value for key in _IMAGE_DATA_KEYS)
            ):
                raise UnsupportedError(IMAGES_UNSUPPORTED_MESSAGE)
            values += value.values()
        elif isinstance(value, str) and value.startswith("data:image/"):
            raise UnsupportedError(IMAGES_UNSUPPORTED_MESSAGE)
