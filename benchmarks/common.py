"""Constants and helpers of the benchmark scripts."""

import json
import os
import time
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
SHARED_DIRECTORY = Path(os.environ.get("LEVSGL_SHARED", REPOSITORY_ROOT.parent / "shared"))
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_workload(name):
    lines = (SHARED_DIRECTORY / "workloads" / f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def time_call(function, *args, **kwargs):
    """Return the duration of `function(*args, **kwargs)` in seconds, and its value."""
    start_time = time.perf_counter()
    value = function(*args, **kwargs)
    return time.perf_counter() - start_time, value
