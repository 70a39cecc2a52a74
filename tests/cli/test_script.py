"""How the console script's process exits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.data import REPOSITORY_ROOT
from tests.support.servers import VENV_BIN_DIRECTORY

SUBPROCESS_ENVIRONMENT = os.environ | {"PYTHONUNBUFFERED": ""}
SCRIPT_SOURCE = """
import atexit, gc, sys, threading
from levsgl.cli import script

def print_after_main_thread():
    threading.main_thread().join()
    print("thread")

def main():
    {body}

atexit.register(print, "handler")
script.main = main
sys.exit(script.run_script())
"""


def run_program(body, stdout=subprocess.PIPE):
    command = [sys.executable, "-c", SCRIPT_SOURCE.format(body=body)]
    return subprocess.run(
        command,
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        env=SUBPROCESS_ENVIRONMENT,
        timeout=120,
    )


def test_command_that_loads_model_writes_nothing_to_stderr(tiny_model_directory):
    command = [
        VENV_BIN_DIRECTORY / "levsgl",
        "ask",
        REPOSITORY_ROOT / "examples/ticket.json",
        "--json",
    ]
    command += ["--model", tiny_model_directory(), "--calibration", "none"]
    process = subprocess.run(
        command, capture_output=True, text=True, env=SUBPROCESS_ENVIRONMENT, timeout=300
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert list(json.loads(process.stdout)["answers"]) == ["team", "refund", "mood"]


def test_exit_preserves_status_threads_handlers_and_buffered_output():
    process = run_program(
        "print('command'); threading.Thread(target=print_after_main_thread).start(); return 3"
    )
    assert (process.returncode, process.stderr) == (3, "")
    assert process.stdout.split() == ["command", "thread", "handler"]


@pytest.mark.parametrize(("exception", "exit_status"), [("ValueError()", 1), ("SystemExit(4)", 4)])
def test_exception_unfreezes_objects_before_teardown(exception, exit_status):
    process = run_program(
        f"gc.freeze(); atexit.register(lambda: print(gc.get_freeze_count())); raise {exception}"
    )
    assert (process.returncode, process.stdout.split()) == (exit_status, ["0", "handler"])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_full_standard_output_exits_with_one_error_line():
    with Path("/dev/full").open("w") as full_device:
        process = run_program("print('command'); return 0", stdout=full_device)
    [line] = process.stderr.splitlines()
    assert process.returncode == 1 and "No space left on device" in line


def test_closed_pipe_exits_with_status_141_and_no_message():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w") as pipe:
        process = run_program("print('command'); return 0", stdout=pipe)
    assert (process.returncode, process.stderr) == (141, "")
