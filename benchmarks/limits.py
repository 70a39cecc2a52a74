"""Measures scaling, caching, and overhead relative to matmul and tokenizer lower bounds.

python -m benchmarks.limits
"""

import resource
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import torch

import levsgl
from benchmarks.common import SHARED_DIRECTORY, SMALL_MODEL, read_workload, time_call
from levsgl.engine.embedded.openmp import release_openmp_threads
from levsgl.workflows.benchmark import add_random_prefix
from tests.support.scripted import build_scripted_decider

WEIGHT_SHAPES = [
    (576, 576),
    (192, 576),
    (192, 576),
    (576, 576),
    (1536, 576),
    (1536, 576),
    (576, 1536),
]
LAYER_COUNT = 30


def get_peak_rss_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def measure_question_scaling(decider):
    """Must run first, because the peak RSS of a process never decreases."""
    state, baseline_rss_mib = read_workload("document")[0]["state"], get_peak_rss_mib()
    for question_count in (100, 1000):
        questions = {
            str(i): {"type": "noul", "instructions": f"Is clause {i} fair?"}
            for i in range(question_count)
        }
        seconds, result = time_call(decider.system_one, add_random_prefix(state), questions)
        print(
            f"{question_count} questions on the document: {seconds:.1f} s, "
            f"{result.usage.x_computed_tokens} tokens, "
            f"peak {get_peak_rss_mib() - baseline_rss_mib} MiB over the loaded model"
        )


def measure_cached_document(decider):
    request = read_workload("document")[1]
    cold_seconds, _ = time_call(decider.respond, request)
    modified_questions = {
        name: question | {"instructions": f"Now: {question['instructions']}"}
        for name, question in request["questions"].items()
    }
    cached_state_seconds, _ = time_call(decider.system_one, request["state"], modified_questions)
    cached_request_seconds, _ = time_call(decider.respond, request)
    print(
        f"document: {cold_seconds:.2f} s cold, {cached_state_seconds:.2f} s with new questions, "
        f"{cached_request_seconds:.4f} s repeated"
    )


def measure_matmul_ratio(decider):
    """Print request time divided by the time of its matmuls alone, in torch and in oneDNN."""
    weights = [torch.randn(shape) for shape in WEIGHT_SHAPES]
    packed_weights = [torch.ops.mkldnn._reorder_linear_weight(weight, 256) for weight in weights]

    def run_torch_matmuls(inputs):
        for activations, weight in [*zip(inputs, weights, strict=True)] * LAYER_COUNT:
            torch.nn.functional.linear(activations, weight)

    def run_onednn_matmuls(inputs):
        for activations, weight in [*zip(inputs, packed_weights, strict=True)] * LAYER_COUNT:
            torch.ops.mkldnn._linear_pointwise(activations, weight, None, "none", [], "")

    for workload_name in ("passage", "checklist"):
        time_ratios = []
        for request in read_workload(workload_name)[-5:]:
            seconds, result = time_call(
                decider.system_one, add_random_prefix(request["state"]), request["questions"]
            )
            inputs = [
                torch.randn(result.usage.x_computed_tokens, input_size)
                for _, input_size in WEIGHT_SHAPES
            ]
            time_ratios.append(
                [
                    seconds / time_call(run_matmuls, inputs)[0]
                    for run_matmuls in (run_torch_matmuls, run_onednn_matmuls)
                ]
            )
            release_openmp_threads()
        print(
            "{}: {:.2f} x torch's matmul floor, {:.2f} x oneDNN's".format(
                workload_name, *map(median, zip(*time_ratios, strict=True))
            )
        )


def measure_frontend_overhead(chat_template):
    """Print the CPU time outside the engine, for 100 questions on 7,000 tokens."""
    text = (SHARED_DIRECTORY / "data/documents/pep-0484.rst").read_text()
    state = chat_template.tokenizer.decode(chat_template.tokenizer.encode(text[:40_000])[:7000])
    questions = dict(
        list(read_workload("checklist")[0]["questions"].items())
        + [
            (f"{name}b", question)
            for name, question in read_workload("checklist")[1]["questions"].items()
        ][:36]
    )
    decider, request_times_ms, tokenizer_times_ms = build_scripted_decider(chat_template), [], []
    decider.engine._compute_logprobs = lambda row: [-1.0] * len(row.label_token_ids)
    for _ in range(15):
        for times_ms, function in (
            (request_times_ms, lambda: decider.system_one(add_random_prefix(state), questions)),
            (tokenizer_times_ms, lambda: chat_template.tokenizer.encode(add_random_prefix(state))),
        ):
            start_time = time.process_time()
            function()
            times_ms.append(1000 * (time.process_time() - start_time))
    print(
        f"outside the engine: {median(request_times_ms):.1f} ms of CPU; "
        f"tokenizing: {median(tokenizer_times_ms):.1f} ms"
    )


def measure_startup():
    for command in (
        [sys.executable, "-c", "import levsgl"],
        [Path(sys.executable).with_name("levsgl"), "--help"],
    ):
        seconds = median(
            time_call(subprocess.run, command, capture_output=True)[0] for _ in range(5)
        )
        print(f"{command[-1]}: {seconds:.3f} s")


if __name__ == "__main__":
    with levsgl.load(SMALL_MODEL, calibration=False) as decider:
        decider.respond(read_workload("short")[0])
        print(decider)
        measure_question_scaling(decider)
        measure_cached_document(decider)
        measure_matmul_ratio(decider)
        measure_frontend_overhead(decider.prompt_builder.chat_template)
    measure_startup()
