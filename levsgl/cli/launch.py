"""Run sglang.launch_server with levsgl's /v1/systemone in its process."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace

from levsgl.cli import options
from levsgl.cli.server_options import add_server_arguments
from levsgl.errors import LevsglError


def add_arguments(parser: ArgumentParser) -> None:
    options.add_prompt_arguments(parser)
    add_server_arguments(parser)
    parser.add_argument("flags", nargs="*", metavar="-- SGLANG_FLAGS")


def run(args: Namespace) -> None:
    from importlib.util import find_spec

    from levsgl.calibration.profile import Profile
    from levsgl.loading import check_calibration_source
    from levsgl.prompt.format import load_format
    from levsgl_server.settings import build_settings, read_environment_keys
    from levsgl_server.sglang_plugin.entry_point import OPTIONS_VARIABLE

    if not find_spec("sglang.srt.plugins"):
        if sys.version_info >= (3, 14):
            raise LevsglError(
                "launch needs the SGLang engine, which has no build for Python "
                f"{sys.version_info[0]}.{sys.version_info[1]}; install levsgl's cuda extra in a "
                "Python 3.13 environment (uv venv --python 3.13), and run levsgl launch there"
            )
        raise LevsglError(
            "launch needs the SGLang engine, 0.5.23 or later; install levsgl's cuda extra"
        )
    if os.environ.get("SGLANG_RUST_SERVER", "0").lower() not in ("0", "false", ""):
        raise LevsglError("launch needs SGLang's Python server; unset SGLANG_RUST_SERVER")
    # Reject an invalid key or file before SGLang starts.
    build_settings(vars(args), "localhost", read_environment_keys())
    check_calibration_source(options.get_calibration_source(args))
    if options.get_calibration_source(args):
        Profile.load(args.calibration)
    if args.format:
        load_format(args.format)
    environment = dict(os.environ)
    # SGLang's own flags may hold its key.
    environment[OPTIONS_VARIABLE] = json.dumps(vars(args) | {"flags": None})
    if environment.get("SGLANG_PLUGINS"):
        environment["SGLANG_PLUGINS"] += ",levsgl"
    command = [sys.executable, "-m", "sglang.launch_server", *args.flags]
    os.execve(sys.executable, command, environment)
