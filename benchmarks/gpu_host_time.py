"""The host's share of a call on the CUDA graph path, with each replay a no-op. Needs no GPU."""

import tempfile
import time
from statistics import median

import levsgl
from benchmarks.gpu import REQUEST_SIZES, build_request
from levsgl.engine.embedded.cuda_graph_runner import CudaGraphRunner
from tests.support.models import save_tiny_model
from tests.support.stepping import override_engine_config

REPEAT_COUNT = 200


def measure_cpu_ms(decider, request_size, has_new_questions):
    """Return the median CPU time of all threads, over calls on cold states."""
    durations_seconds = []
    for index in range(REPEAT_COUNT):
        request = build_request(*request_size, seed=index if has_new_questions else 0)
        start_time = time.process_time()
        decider.system_one(*request)
        durations_seconds.append(time.process_time() - start_time)
    return 1000 * median(durations_seconds)


def main():
    for architecture in ("qwen3", "qwen3.5"):
        with tempfile.TemporaryDirectory() as model_directory:
            save_tiny_model(architecture, model_directory)
            decider = levsgl.load(model_directory, calibration=False, device="cpu", cache_gib=0.1)
        with decider:
            override_engine_config(decider, max_batched_tokens=4096, recurrent_chunk_size=64)
            runner = decider.engine.runner
            runner.model.hidden_pool.zero_()
            runner.graph_runner = CudaGraphRunner(
                runner.model, runner.config, lambda _: lambda: None, compile_layers=False
            )
            for request_size in REQUEST_SIZES[:3]:
                repeated_ms, new_ms = (
                    measure_cpu_ms(decider, request_size, has_new_questions)
                    for has_new_questions in (False, True)
                )
                print(
                    f"{architecture}, {request_size[0]} × {request_size[1]}: {repeated_ms:.1f} ms, "
                    f"and {new_ms:.1f} ms with new questions"
                )


if __name__ == "__main__":
    main()
