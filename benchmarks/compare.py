"""Compares levsgl with peer libraries, interleaved, on equal requests, weights, dtype and threads.

make peers
python -m benchmarks.compare
"""

import argparse
import json
import subprocess
from collections import defaultdict
from functools import partial
from statistics import median
from unittest.mock import patch
from urllib.request import urlopen

import httpx2
import sglang as sgl

import levsgl
from benchmarks.common import REPOSITORY_ROOT, SMALL_MODEL, read_workload, time_call
from levsgl.protocol.request import parse_questions
from levsgl.workflows.benchmark import add_random_prefix
from tests.support.servers import start_sglang

REQUEST_COUNTS = {"short": 30, "passage": 5, "checklist": 3, "document": 2}
PEER_NAMES = ("llm2jev", "decider-ai", "decider-ai packed", "anyjev", "anyjev raw")


@sgl.function
def run_stock_frontend(s, prompt_builder, state, questions):
    """Run levsgl's prompts with the stock frontend's fork and select."""
    (_, system_prompt), (_, text) = prompt_builder.render_opening_messages(state)
    s += f"<|im_start|>system\n{system_prompt}<|im_end|>\n<|im_start|>user\n{text}"
    forks = s.fork(len(questions))
    for fork, question in zip(forks, parse_questions(questions).values(), strict=True):
        rendered_question = prompt_builder.render_question(question)
        fork += f"{rendered_question.text}<|im_end|>\n<|im_start|>assistant\n"
        fork += rendered_question.assistant_prefix + sgl.select("answer", rendered_question.codes)
    return [fork["answer"] for fork in forks]


def build_runners(server, plugin_server, peer_process):
    """Return functions, by name, from a state and questions to seconds and computed tokens or 0."""
    embedded_decider = levsgl.load(SMALL_MODEL, calibration=False)
    sglang_decider = levsgl.connect(server.url, calibration=False)
    client = httpx2.Client(timeout=3600)

    def build_decider_runner(decider):
        def run_request(state, questions):
            seconds, result = time_call(decider.system_one, state, questions)
            return seconds, result.usage.x_computed_tokens

        return run_request

    def build_server_runner(send_request):
        return lambda state, questions: (time_call(send_request, state, questions)[0], 0)

    def build_endpoint_runner(target_server):
        def post_request(state, questions):
            body = {"model": SMALL_MODEL, "state": state, "questions": questions}
            client.post(f"{target_server.url}/v1/systemone", json=body).raise_for_status()

        return build_server_runner(post_request)

    def build_frontend_runner(target_server):
        backend = sgl.RuntimeEndpoint(target_server.url)
        return build_server_runner(
            partial(run_stock_frontend.run, sglang_decider.prompt_builder, backend=backend),
        )

    def build_peer_runner(name):
        def run_request(state, questions):
            print(json.dumps([name, state, questions]), file=peer_process.stdin, flush=True)
            return float(peer_process.stdout.readline()), 0

        return run_request

    return {
        "levsgl embedded": build_decider_runner(embedded_decider),
        "levsgl on SGLang": build_decider_runner(sglang_decider),
        "levsgl launch": build_endpoint_runner(plugin_server),
        "SGLang native": build_endpoint_runner(server),
        "stock frontend": build_frontend_runner(server),
        "stock frontend on launch": build_frontend_runner(plugin_server),
        **{name: build_peer_runner(name) for name in PEER_NAMES},
    }


def is_included(name, workload_name, request_index):
    """Return whether runner `name` gets this request. Some peers take minutes on large ones."""
    if name.startswith("stock frontend"):
        return workload_name == "checklist"
    if name in PEER_NAMES and workload_name == "checklist":
        return request_index == 0 or name.endswith("packed")
    return workload_name != "document" or name not in PEER_NAMES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(REQUEST_COUNTS))
    parser.add_argument("--only", nargs="+", metavar="RUNNER")
    parser.add_argument("--threads", default="2", help="for the SGLang servers")
    args = parser.parse_args()
    command = [REPOSITORY_ROOT / ".peers/bin/python", "-m", "benchmarks.peer"]
    start_server = partial(
        start_sglang, SMALL_MODEL, cache_tokens=32768, environment={"OMP_NUM_THREADS": args.threads}
    )
    with (
        # SGLang 0.5.2's frontend passes `cafile`, which Python 3.13 removed.
        patch(
            "urllib.request.urlopen", lambda *args, cafile=None, **kwargs: urlopen(*args, **kwargs)
        ),
        start_server() as server,
        start_server(launch=True) as plugin_server,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as peer_process,
    ):
        runners = build_runners(
            server.wait_until_ready(), plugin_server.wait_until_ready(), peer_process
        )
        runners = {name: runners[name] for name in args.only or runners}
        warmup_request = read_workload("short")[-1]
        for run_request in runners.values():
            run_request(warmup_request["state"], warmup_request["questions"])
        for workload_name in args.workloads:
            measurements = defaultdict(list)
            for request_index, request in enumerate(
                read_workload(workload_name)[-1 - REQUEST_COUNTS[workload_name] : -1]
            ):
                for name, run_request in runners.items():
                    if is_included(name, workload_name, request_index):
                        measurements[name].append(
                            run_request(add_random_prefix(request["state"]), request["questions"])
                        )
            for name, samples in measurements.items():
                seconds, token_count = (median(column) for column in zip(*samples, strict=True))
                print(
                    f"{workload_name:10} {name:24} {seconds:8.3f} s {token_count or '':>8}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
