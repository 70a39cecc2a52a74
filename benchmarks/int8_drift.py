"""Compares int8 with float32 on labelled items, and with itself in other batches.

Logprobs are cached under runs/.
"""

import argparse
from pathlib import Path
from statistics import fmean

import levsgl
from benchmarks.common import REPOSITORY_ROOT, read_workload
from benchmarks.tasks import EVALUATION_ITEM_COUNTS, read_items
from levsgl.evaluation.runs import read_run

SHORT_ITEM_COUNTS = {"train/sms-spam": 90, "train/trec": 50, "train/sst5": 60}


def compute_drift(first_probabilities, second_probabilities):
    return max(abs(a - b) for a, b in zip(first_probabilities, second_probabilities, strict=True))


def measure_batch_variation(decider):
    """Return the largest drift between questions asked together and alone, on a cold cache."""
    drifts = []
    for index, request in enumerate(read_workload("short")[:4]):
        together = decider.system_one(request["state"], request["questions"]).trace.branches
        for branch, (name, question) in zip(together, request["questions"].items(), strict=True):
            cold_decider = decider.partitioned(f"{index} {name}")
            [alone] = cold_decider.system_one(request["state"], {name: question}).trace.branches
            drifts.append(compute_drift(branch.raw, alone.raw))
    return max(drifts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--short", action="store_true", help="three tasks with short prompts")
    args = parser.parse_args()
    model, items = (
        args.model,
        read_items(SHORT_ITEM_COUNTS if args.short else EVALUATION_ITEM_COUNTS),
    )
    runs = []
    for dtype in ("int8", "float32"):
        run_path = REPOSITORY_ROOT / f"runs/{Path(model).name}-{dtype}.jsonl"
        with levsgl.load(model, dtype=dtype, calibration=False, cache_gib=0.5) as decider:
            report = levsgl.evaluate(decider, items, save=run_path, concurrency=16)
            if dtype == "int8":
                print(f"alone against together: {measure_batch_variation(decider):.1e}")
        runs.append(read_run(run_path)[1])
        print(dtype, *report.format_rows(), sep="\n", flush=True)
    pairs = [(runs[0][key].probabilities, runs[1][key].probabilities) for key in runs[0]]
    drifts = [compute_drift(*pair) for pair in pairs]
    changed_count = sum(a.index(max(a)) != b.index(max(b)) for a, b in pairs)
    print(
        f"{len(pairs)} items: drift {fmean(drifts):.4f} on average and {max(drifts):.3f} at most; "
        f"{changed_count} answers changed"
    )


if __name__ == "__main__":
    main()
