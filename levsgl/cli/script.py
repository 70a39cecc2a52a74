"""The console script: runs a command, then exits without the interpreter's teardown.

Commands call `gc.freeze()` after loading a model. Teardown never frees frozen reference cycles, so
nanobind reports Triton's as leaks. Unfreezing them first would add a second to every command.
"""

import atexit
import gc
import os
import sys
from typing import NoReturn

from levsgl.cli.main import ERROR_EXIT_CODE, INTERRUPT_EXIT_CODE, main, report_error


def run_script() -> int:
    """Run the command in `sys.argv` and return its exit status."""
    try:
        exit_status = main()
    except BaseException:
        gc.unfreeze()  # The interpreter prints the exception and tears down as usual.
        raise
    if exit_status in (ERROR_EXIT_CODE, INTERRUPT_EXIT_CODE):
        # Joining threads would wait for the abandoned requests to a stalled server.
        _exit_without_teardown(exit_status)
    # Registered last, this runs after non-daemon threads are joined and before any other handler.
    atexit.register(_exit_without_teardown, exit_status)
    return exit_status


def _exit_without_teardown(exit_status: int) -> NoReturn:
    atexit.unregister(_exit_without_teardown)
    atexit._run_exitfuncs()
    try:
        for stream in filter(None, (sys.stdout, sys.stderr)):  # None if the descriptor is closed.
            stream.flush()
    except OSError as error:
        if exit_status != ERROR_EXIT_CODE:  # Otherwise `main` has reported the failed write.
            exit_status = report_error(error)
    os._exit(exit_status)
