"""Times each batching strategy for a short request's token ids on a stock SGLang server.

python -m benchmarks.passes
"""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import httpx2

import levsgl
from benchmarks.common import SMALL_MODEL, read_workload, time_call
from levsgl.engine.base import get_common_prefix_length
from levsgl.workflows.benchmark import add_random_prefix
from tests.support.servers import start_sglang


def build_strategies(client, pool):
    """Return functions, by name, that send a request's prompts, sorted by ascending length."""

    def send_batches(*batches):
        for prompts in batches:
            fields = {"return_logprob": True, "token_ids_logprob": [100, 200]}
            body = {"input_ids": prompts, "sampling_params": {"max_new_tokens": 0}, **fields}
            client.post("/generate", json=body).raise_for_status()

    def send_pipelined(prompts):
        future = pool.submit(send_batches, prompts[-1:])
        time.sleep(0.02)
        send_batches(prompts[:-1])
        future.result()

    return {
        "one token": lambda prompts: send_batches([prompts[0][:1]]),
        "one batch": send_batches,
        "the bare state first": lambda prompts: send_batches(
            [prompts[0][: get_common_prefix_length(*prompts[:2])]], prompts
        ),
        "the shortest branch first": lambda prompts: send_batches(prompts[:1], prompts[1:]),
        "the longest branch first": lambda prompts: send_batches(prompts[-1:], prompts[:-1]),
        "the same, with the rest already queued": send_pipelined,
    }


def main():
    with (
        start_sglang(SMALL_MODEL, environment={"OMP_NUM_THREADS": "2"}) as server,
        levsgl.connect(server.wait_until_ready().url, calibration=False) as decider,
        levsgl.load(SMALL_MODEL, calibration=False) as embedded_decider,
        httpx2.Client(base_url=server.url, timeout=600) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        durations_by_strategy = defaultdict(list)
        for request in read_workload("short")[:30]:

            def build_cold_request(request=request):
                return request | {"state": add_random_prefix(request["state"])}

            for name, strategy in build_strategies(client, pool).items():
                branches = embedded_decider.respond(build_cold_request()).trace.branches
                prompts = sorted(((*branch.prefix, *branch.suffix) for branch in branches), key=len)
                durations_by_strategy[name].append(time_call(strategy, prompts)[0])
            durations_by_strategy["levsgl"].append(
                time_call(decider.respond, build_cold_request())[0]
            )
            body = build_cold_request() | {"model": SMALL_MODEL}
            endpoint_seconds, response = time_call(client.post, "/v1/systemone", json=body)
            response.raise_for_status()
            durations_by_strategy["SGLang's endpoint"].append(endpoint_seconds)
        for name, samples in durations_by_strategy.items():
            print(f"{name:40} {median(samples):.3f} s")


if __name__ == "__main__":
    main()
