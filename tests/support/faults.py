"""Runs the command line in a child process, which is killed or runs out of space as it writes."""

import contextlib
import io
import itertools
import multiprocessing
import os
import resource
import signal
import sys

from levsgl.cli.main import main

# A fork server imports these once. Unlike the test process, it has started no torch threads.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        __name__,
        "levsgl.engine.embedded.factory",
        "levsgl.training.export",
        "levsgl.workflows.train",
        "scipy.optimize",
        "sklearn.model_selection",
        "transformers.models.llama.modeling_llama",
    ]
)


def run_with_fault(arguments, directory, **fault):
    """Return the exit status (-9 after SIGKILL) and the standard error of the command.

    `max_file_bytes` fails each write past that offset, or with `is_killed` sends SIGKILL there.
    `kill_at_rename` sends SIGKILL just before that rename (counted from 0) under `directory`.
    """
    receiver, sender = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(
        target=_run_child, args=(list(map(str, arguments)), str(directory), sender), kwargs=fault
    )
    process.start()
    process.join()
    return process.exitcode, receiver.recv() if receiver.poll() else ""


def _kill_self(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def _run_child(
    arguments, directory, sender, max_file_bytes=None, is_killed=False, kill_at_rename=None
):
    os.chdir(directory)
    rename_indices = itertools.count()

    def kill_before_rename(event, event_arguments):
        is_rename = event == "os.rename" and os.path.realpath(event_arguments[1]).startswith(
            os.path.realpath(directory)
        )
        if is_rename and next(rename_indices) == kill_at_rename:
            _kill_self()

    sys.addaudithook(kill_before_rename)
    signal.signal(signal.SIGXFSZ, _kill_self if is_killed else signal.SIG_IGN)
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    errors = io.StringIO()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors):
        exit_status = main(arguments)
    sender.send(errors.getvalue())
    sys.exit(exit_status)
