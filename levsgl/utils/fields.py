"""Pydantic fields shared by responses and stored files."""

from typing import Any

from pydantic import Field


def create_optional_field(default: object = None) -> Any:
    """Return a field that dumps omit while it is `default`, so older files are saved unchanged."""
    return Field(default=default, exclude_if=lambda value: value == default)
