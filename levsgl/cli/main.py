"""Parses the command line, and converts an expected error to one line and an exit status."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from levsgl import __version__
from levsgl.cli import (
    ask,
    batch,
    bench,
    calibrate,
    compare,
    doctor,
    evaluate,
    export,
    launch,
    mcp,
    profile,
    review,
    serve,
    train,
)
from levsgl.cli.paths import check_output_paths
from levsgl.errors import LevsglError

ERROR_EXIT_CODE = 1
INTERRUPT_EXIT_CODE = 130

_COMMANDS = {
    "ask": ask,
    "serve": serve,
    "launch": launch,
    "mcp": mcp,
    "batch": batch,
    "review": review,
    "calibrate": calibrate,
    "eval": evaluate,
    "profile": profile,
    "compare": compare,
    "train": train,
    "export": export,
    "bench": bench,
    "doctor": doctor,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="levsgl", description="Typed, calibrated decisions from your own open model."
    )
    parser.add_argument("--version", action="version", version=f"levsgl {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv` (default: `sys.argv[1:]`) and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Some encodings lack the bar characters.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        if args.command == "serve":
            from levsgl.cli.config import read_configured_arguments

            flags = read_configured_arguments(serve.add_arguments, argv[1:])
            args = build_parser().parse_args([argv[0], *flags, *argv[1:]])
        check_output_paths(args)
        return _COMMANDS[args.command].run(args) or 0
    except KeyboardInterrupt:
        return INTERRUPT_EXIT_CODE
    except (LevsglError, OSError) as error:
        return report_error(error)


def report_error(error: LevsglError | OSError) -> int:
    """Print `error` as one line, unless it is a closed pipe, and return the exit status."""
    if isinstance(error, BrokenPipeError):
        return 141
    print(f"levsgl: {' '.join(str(error).split())}", file=sys.stderr)
    return ERROR_EXIT_CODE
