"""A cell's value as text."""

import math

from levsgl.prompt.filters import format_as_line
from levsgl.protocol.json_conversion import convert_to_json


def format_cell(value: object) -> str:
    """Return a string unchanged, a date in ISO 8601, a null as "", and the rest as JSON."""
    if type(value) is str:
        return value
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    json_value = convert_to_json(value)
    return "" if json_value is None else format_as_line(json_value)
