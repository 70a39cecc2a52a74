"""Ownership of threads by a process. A forked child inherits objects, but not their threads."""

import os

from levsgl.errors import EngineError


def check_owner_process(owner_pid: int) -> None:
    """Raise `EngineError` if the current process is not `owner_pid`."""
    if os.getpid() != owner_pid:
        raise EngineError(
            f"a decider of process {owner_pid} cannot be used in its forked child; create one in "
            "each process under the 'spawn' start method, or share this one among threads"
        )
