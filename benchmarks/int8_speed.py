"""Times int8 beside floating point and llama.cpp, on the same cold requests.

`llama-server` gets the token ids of each of levsgl's prompts in order, with its prompt cache on.
"""

import argparse
import shutil
from pathlib import Path
from resource import RUSAGE_SELF, getrusage
from statistics import median

import httpx2
import torch

import levsgl
from benchmarks.common import read_workload, time_call
from levsgl.workflows.benchmark import add_random_prefix
from tests.support.servers import ServerProcess, find_free_port

REQUEST_COUNTS = {"short": 5, "passage": 2, "checklist": 1, "document": 1}
WARMUP_REQUEST = read_workload("short")[0]
SERVER_FLAGS = [
    "--flash-attn",
    "on",
    "--ctx-size",
    6144,
    "--parallel",
    1,
    "--cache-ram",
    0,
    "--no-warmup",
]


def complete_prompts(server, result):
    for branch in result.trace.branches:
        prompt = [*branch.prefix, *branch.suffix]
        body = {"prompt": prompt, "n_predict": 1, "cache_prompt": True}
        httpx2.post(f"{server.url}/completion", json=body, timeout=3600).raise_for_status()


def print_profile(decider, request):
    config = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
    with torch.profiler.profile(experimental_config=config) as profile:
        state = add_random_prefix(request["state"])
        seconds, _ = time_call(decider.system_one, state, request["questions"])
    for event in sorted(profile.key_averages(), key=lambda x: -x.self_cpu_time_total)[:5]:
        print(f"{event.key:52} {event.self_cpu_time_total / 1e6 / seconds:.1%} of a request")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--gguf", nargs="*", default=[], help="the same model for llama.cpp")
    parser.add_argument("--dtypes", nargs="*", default=["float32"], help="to time beside int8")
    parser.add_argument("--workloads", nargs="+", default=list(REQUEST_COUNTS))
    args = parser.parse_args()
    requests = [
        (name, add_random_prefix(request["state"]), request["questions"])
        for name in args.workloads
        for request in read_workload(name)[-REQUEST_COUNTS[name] :]
    ]

    def print_medians(contender, durations_seconds):
        for workload_name in args.workloads:
            samples = [
                (seconds, result.usage.x_computed_tokens / seconds)
                for (name, *_), seconds, result in zip(
                    requests, durations_seconds, results, strict=True
                )
                if name == workload_name
            ]
            seconds, rate = map(median, zip(*samples, strict=True))
            print(f"{workload_name:10} {contender:28} {seconds:7.2f} s {rate:6.1f} tokens/s")

    # One decider at a time, since a second one's threads would slow both.
    for dtype in ("int8", *args.dtypes):
        with levsgl.load(args.model, dtype=dtype, calibration=False) as decider:
            warmup = decider.system_one(WARMUP_REQUEST["state"], WARMUP_REQUEST["questions"])
            timings = [time_call(decider.system_one, *request[1:]) for request in requests]
            durations_seconds, results = zip(*timings, strict=True)
            print_medians(dtype, durations_seconds)
            if dtype == "int8":
                print(f"peak memory {getrusage(RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.1f} GB")
                if "passage" in args.workloads:
                    print_profile(decider, read_workload("passage")[0])
    for path in args.gguf:
        command = [shutil.which("llama-server"), "--model", path, *SERVER_FLAGS]
        with ServerProcess([*command, "-t", torch.get_num_threads()], find_free_port()) as server:
            complete_prompts(server.wait_until_ready(), warmup)
            print_medians(
                Path(path).stem, [time_call(complete_prompts, server, x)[0] for x in results]
            )


if __name__ == "__main__":
    main()
