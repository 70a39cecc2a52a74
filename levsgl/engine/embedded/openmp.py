"""Keeps the engine's OpenMP threads spinning between operations.

Each thread that calls torch gets its own OpenMP worker threads. Once all of them together exceed
the core count, GNU OpenMP suspends workers after every operation, a thousand times in a step.
"""

import ctypes
import sys

_OMP_PAUSE_SOFT = 1


def release_openmp_threads() -> None:
    """End the calling thread's OpenMP workers. It gets new ones if it calls torch again."""
    if sys.platform == "linux" and (
        pause_resources := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    ):
        pause_resources(_OMP_PAUSE_SOFT)
