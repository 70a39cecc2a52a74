"""Whole calls on a GPU, on random bfloat16 weights in the shapes of two 4B models.

Prints Markdown tables of latency and throughput: with CUDA graphs, eagerly, and for a plain batched
transformers forward pass. Where SGLang's engine is installed, it adds `levsgl launch` and SGLang's
own route.
"""

import argparse
import gc
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median, quantiles

import torch
import transformers

import levsgl
from benchmarks.common import SMALL_MODEL, time_call
from benchmarks.gpu_servers import iter_sglang_clients
from levsgl.workflows.benchmark import add_random_prefix
from tests.support.data import generate_prose, generate_prose_nouls

COMMON_SHAPE = {"hidden_size": 2560, "max_position_embeddings": 32_768, "tie_word_embeddings": True}
MODEL_CONFIGS = {
    "Qwen3-4B": partial(
        transformers.Qwen3Config,
        **COMMON_SHAPE,
        num_hidden_layers=36,
        intermediate_size=9728,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
    ),
    "Qwen3.5-4B": partial(
        transformers.Qwen3_5TextConfig,
        **COMMON_SHAPE,
        num_hidden_layers=32,
        intermediate_size=9216,
        num_attention_heads=16,
        num_key_value_heads=4,
        head_dim=256,
    ),
}
REQUEST_SIZES = [(128, 1), (512, 8), (512, 64), (4096, 8)]
"""State tokens and question count."""
CALLER_COUNTS = (4, 32)
MAX_SECONDS_PER_CELL = 2
MAX_BASELINE_BATCH_TOKENS = 16_384


def build_request(state_length, question_count, seed=0):
    """Return a state that no cache has seen, and questions of about 48 tokens each."""
    return add_random_prefix(generate_prose(state_length, seed)), generate_prose_nouls(
        question_count, 36, seed
    )


def measure_latency_ms(prepare_call, max_repeat_count=25):
    """Return the median over calls from `prepare_call()`, after one warm-up call."""
    prepare_call()()
    durations_seconds = []
    while len(durations_seconds) < 3 or (
        len(durations_seconds) < max_repeat_count and sum(durations_seconds) < MAX_SECONDS_PER_CELL
    ):
        durations_seconds.append(time_call(prepare_call())[0])
    return 1000 * median(durations_seconds)


def measure_latency_row(system_one, is_state_cached=False):
    def prepare_call(request_size):
        state, questions = build_request(*request_size)
        if is_state_cached:
            system_one(state, generate_prose_nouls(request_size[1], 36, seed=1))
        return partial(system_one, state, questions)

    return [
        f"{measure_latency_ms(partial(prepare_call, request_size)):,.1f}"
        for request_size in REQUEST_SIZES
    ]


def measure_throughput_row(system_one):
    """Each caller sends cold states of 64 to 2,048 tokens with 8 questions, one after another."""
    requests = [build_request(64 + seed * 617 % 1985, 8, seed) for seed in range(128)]
    cells = []
    for caller_count in CALLER_COUNTS:
        requests = [(add_random_prefix(state), questions) for state, questions in requests]
        start_time = time.perf_counter()
        with ThreadPoolExecutor(caller_count) as pool:
            durations_seconds = list(
                pool.map(lambda request: time_call(system_one, *request)[0], requests)
            )
        percentiles = quantiles(durations_seconds, n=100)
        cells += [
            f"{8 * len(requests) / (time.perf_counter() - start_time):,.0f}",
            f"{1000 * percentiles[49]:,.0f}, {1000 * percentiles[98]:,.0f}",
        ]
    return cells


@torch.inference_mode()
def run_batched_forward(model, prompts):
    """Return the hidden states at the last position, for right-padded batches of `prompts`."""
    max_prompt_length = max(map(len, prompts))
    rows = torch.tensor([[*prompt, *[0] * (max_prompt_length - len(prompt))] for prompt in prompts])
    batches = rows.to(model.device).split(max(1, MAX_BASELINE_BATCH_TOKENS // max_prompt_length))
    return [model.model(batch, use_cache=False).last_hidden_state[:, -1].cpu() for batch in batches]


def print_table(title, columns, rows):
    print(f"\n| {title} | {' | '.join(columns)} |\n|{' --- |' * (1 + len(columns))}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def measure_model(name, model_directory, tokenizer, layer_count):
    config = MODEL_CONFIGS[name](vocab_size=len(tokenizer))
    if layer_count:
        config = MODEL_CONFIGS[name](vocab_size=len(tokenizer), num_hidden_layers=layer_count)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(model_directory)
    tokenizer.save_pretrained(model_directory)
    latencies, throughputs = {}, {}
    for path, cuda_graphs in (("CUDA graphs", True), ("eager", False)):
        load_seconds, decider = time_call(
            levsgl.load, model_directory, calibration=False, cuda_graphs=cuda_graphs
        )
        # A compilation after loading is then an error.
        with decider, torch.compiler.set_stance("fail_on_recompile"):
            first_seconds, _ = time_call(decider.system_one, *build_request(700, 5))
            print(
                f"{name}, {decider.engine.description}: loaded in {load_seconds:.0f} s, "
                f"first request (700 × 5) in {1000 * first_seconds:.0f} ms",
                flush=True,
            )
            latencies[path] = measure_latency_row(decider.system_one)
            if cuda_graphs:
                latencies[f"{path}, state cached"] = measure_latency_row(decider.system_one, True)
            throughputs[path] = measure_throughput_row(decider.system_one)
            traces = [
                decider.system_one(*build_request(*request_size)).trace
                for request_size in REQUEST_SIZES
            ]
    latencies["transformers, batched"] = []
    for trace in traces:
        prompts = [(*branch.prefix, *branch.suffix) for branch in trace.branches]
        latency_ms = measure_latency_ms(lambda p=prompts: partial(run_batched_forward, model, p))
        latencies["transformers, batched"].append(f"{latency_ms:,.1f}")
    latencies["input tokens"] = [f"{trace.input_tokens:,}" for trace in traces]
    model = None
    gc.collect()
    torch.cuda.empty_cache()
    for path, system_one in iter_sglang_clients(model_directory):
        latencies[path] = measure_latency_row(system_one)
        throughputs[path] = measure_throughput_row(system_one)
    print_table(f"{name}, ms", [f"{s:,} × {q}" for s, q in REQUEST_SIZES], latencies)
    units = ("decisions/s", "p50, p99 ms")
    print_table(
        name, [f"{n} callers: {unit}" for n in CALLER_COUNTS for unit in units], throughputs
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODEL_CONFIGS))
    parser.add_argument("--layers", type=int, help="fewer layers, for a GPU with under 24 GB")
    parser.add_argument(
        "--tokenizer", default=SMALL_MODEL, help="a name, or a directory when offline"
    )
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    transformers.logging.disable_progress_bar()
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"transformers {transformers.__version__}"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    for name in args.models:
        with tempfile.TemporaryDirectory() as model_directory:
            measure_model(name, model_directory, tokenizer, args.layers)


if __name__ == "__main__":
    main()
