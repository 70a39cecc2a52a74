"""Measures how much one API key can cost a server of its own, and delay another key.

The server runs on loopback, on the 135M model, with a cap on its data segment.
"""

import json
import resource
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import numpy as np
import psutil

from benchmarks.common import SMALL_MODEL, time_call
from levsgl_server.request_limits import zstd
from tests.support.data import NOUL, build_nouls, generate_prose
from tests.support.servers import post_request, start_levsgl

MEMORY_CAP_BYTES = 10 * 2**30


def build_choices(question_count, name_length):
    return {
        str(i): {
            "type": "choice",
            "criteria": {f"o{i}x{j}{'y' * name_length}": None for j in range(255)},
        }
        for i in range(question_count)
    }


def build_refusals():
    def encode(state="x", questions=NOUL):
        return json.dumps({"state": state, "questions": questions}).encode()

    unknown_fields = NOUL["q"] | dict.fromkeys(map(str, range(20_000)), 0)
    empty_objects = b'{"state": [' + b"{}," * 10_000_000 + b'{}], "questions": {}}'
    return {
        "a long id and 20,000 unknown fields": (
            encode(questions={"q" * 50_000: unknown_fields}),
            {},
        ),
        "zstd of 30 MB of {}": (zstd.compress(empty_objects), {"Content-Encoding": "zstd"}),
        "680 questions of 255 options": (encode(questions=build_choices(680, 0)), {}),
        "30 MB of option names": (encode(questions=build_choices(100, 1150)), {}),
        "3 MB of option names": (encode(questions=build_choices(100, 110)), {}),
    }


def measure_refusals(server):
    process = psutil.Process(server.process.pid)
    for name, (body, headers) in build_refusals().items():
        with ThreadPoolExecutor(1) as pool:
            sizes = [process.memory_info().rss]
            future = pool.submit(time_call, post_request, server.url, body, "a", headers=headers)
            while not future.done():
                sizes.append(process.memory_info().rss)
                time.sleep(0.005)
        seconds, response = future.result()
        print(
            f"{name}: {response.status_code} in {seconds:.2f} s, +{max(sizes) - sizes[0] >> 20} MiB"
        )
    for name, state in (("words", generate_prose(950)), ("60,000 dashes", "-" * 60_000)):
        body = {"state": state, "questions": build_nouls(64)}
        post_request(server.url, body, "a")
        seconds, response = time_call(post_request, server.url, body, "a")
        print(
            f"{name}, cached: {seconds:.2f} s for {response.json()['usage']['input_tokens']} tokens"
        )


def measure_short_requests(client, request_count=100):
    durations = []
    for index in range(request_count):
        body = {"state": f"{secrets.token_hex(2)} {generate_prose(20, index)}", "questions": NOUL}
        seconds, response = time_call(client.post, "/v1/systemone", json=body)
        response.raise_for_status()
        durations.append(1000 * seconds)
    health_seconds = time_call(client.get, "/health")[0]
    return "p50 {:.0f} ms, p99 {:.0f} ms; /health {:.2f} s".format(
        *np.percentile(durations, [50, 99]), health_seconds
    )


def measure_flood(server, name, client_count, word_count, questions):
    def send_requests():
        with suppress(httpx2.TransportError):  # The end of the server ends the flood.
            while True:
                state = generate_prose(word_count, secrets.token_hex(4))
                flood_client.post("/v1/systemone", json={"state": state, "questions": questions})

    client, flood_client = (
        httpx2.Client(base_url=server.url, headers={"Authorization": f"Bearer {key}"}, timeout=600)
        for key in "ba"
    )
    print(f"alone: {measure_short_requests(client)}", flush=True)
    for _ in range(client_count):
        threading.Thread(target=send_requests, daemon=True).start()
    print(f"beside {name}: {measure_short_requests(client)}", flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP_BYTES,) * 2)
    for measure, *arguments in (
        (measure_refusals,),
        (measure_flood, "two full contexts with 4,096 questions", 2, 7900, build_nouls(4096)),
        (measure_flood, "64 clients with 300-word states", 64, 300, NOUL),
    ):
        with start_levsgl("--model", SMALL_MODEL, "--api-key", "a", "--api-key", "b") as server:
            measure(server.wait_until_ready(), *arguments)
