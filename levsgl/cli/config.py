"""Reads a command's options from the environment and from a TOML file."""

import os
import tomllib
from argparse import Action, ArgumentParser
from collections.abc import Callable, Sequence

from levsgl.errors import DataError
from levsgl.utils.files import read_text

_VARIABLE_PREFIX = "LEVSGL_SERVE_"
_VARIABLE_NAMES = {"api_key": "LEVSGL_API_KEY"}
_BOOLEANS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def read_configured_arguments(
    add_arguments: Callable[[ArgumentParser], None], argv: Sequence[str]
) -> list[str]:
    """Return flags to put before `argv`, for the options that variables and `--config` set."""
    parser = ArgumentParser(add_help=False)
    add_arguments(parser)
    actions = {action.dest: action for action in parser._actions}
    is_repeatable = {name: type(x).__name__ == "_AppendAction" for name, x in actions.items()}
    parser.set_defaults(**dict.fromkeys(actions))
    args = parser.parse_args(argv)
    values: dict[str, object] = {}
    variables = {
        _VARIABLE_NAMES.get(name, _VARIABLE_PREFIX + name.upper()): name for name in actions
    }
    for variable, text in os.environ.items():
        if name := variables.get(variable):
            values[name] = text.split(",") if is_repeatable[name] else text
    path = args.config or values.get("config")
    file_values = _read_config_file(str(path), actions) if path else {}
    # Rates add up by question, so that naming one does not remove the limit from the others.
    entries = [x for x in file_values.items() if x[0] == "max_error" or x[0] not in values]
    return [
        flag
        for name, value in (*entries, *values.items())
        if name == "max_error" or getattr(args, name) is None
        for flag in _convert_to_flags(actions[name], value, is_repeatable[name])
    ]


def _read_config_file(path: str, actions: dict[str, Action]) -> dict[str, object]:
    try:
        table = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise DataError(f"{path} is not valid TOML: {error}") from None
    values = {key.replace("-", "_"): value for key, value in table.items()}
    if unknown_names := sorted(values.keys() - actions.keys()):
        raise DataError(f"{path}: {unknown_names[0]!r} is not an option of levsgl serve")
    return values


def _convert_to_flags(action: Action, value: object, is_repeatable: bool) -> list[str]:
    flag = action.option_strings[0]
    if action.nargs == 0:
        if (is_set := _BOOLEANS.get(str(value).lower())) is None:
            raise DataError(f"{flag} takes true or false, not {value!r}")
        return [flag] * is_set
    if isinstance(value, dict) and is_repeatable:
        value = [f"{key}={item}" for key, item in value.items()]
    if isinstance(value, dict | bool) or (isinstance(value, list) and not is_repeatable):
        raise DataError(f"{flag} takes one string or number")
    return [f"{flag}={item}" for item in (value if isinstance(value, list) else [value])]
