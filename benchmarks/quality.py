"""Reproduces docs/quality.md. Logprobs are cached under runs/."""

import argparse
from functools import partial
from statistics import fmean

import levsgl
from benchmarks.common import REPOSITORY_ROOT, SHARED_DIRECTORY, time_call
from benchmarks.tasks import EVALUATION_ITEM_COUNTS, read_items
from levsgl.calibration.profile import SHIPPED_PROFILE_DIRECTORY
from levsgl.display.terminal import show_table
from levsgl.evaluation.metrics import compute_ece, estimate_ece_noise_floor

SMALLER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WORDING_TASKS = ["ag-news", "trec", "clinc-domain", "sms-spam", "boolq", "sst5", "stsb"]
SHORT_TASKS = ["ag-news", "trec", "sms-spam"]
COMPARISON_ITEM_COUNT = 40
MANY_OPTION_ITEM_COUNTS = {"clinc150": 20, "banking77": 20}
RUN_DIRECTORY = REPOSITORY_ROOT / "runs"
DEFAULT_RUN_PATH = RUN_DIRECTORY / "default.jsonl"


def evaluate_default_model(item_counts, calibration=None):
    with levsgl.load(calibration=calibration) as decider:
        report = levsgl.evaluate(
            decider, read_items(item_counts), save=DEFAULT_RUN_PATH, concurrency=16
        )
    show_table(report.format_rows())
    print(f"pooled ECE {compute_ece(report.observations):.3f}")
    return report


def compare_default_models():
    """Compare with the first release's default. No calibration has seen these labels."""
    report = evaluate_default_model(EVALUATION_ITEM_COUNTS, calibration=False)
    with levsgl.load(SMALLER_MODEL, dtype="float32", calibration=False) as decider:
        run_path = RUN_DIRECTORY / "SmolLM2-1.7B-Instruct-float32.jsonl"
        baseline = levsgl.evaluate(
            decider, read_items(EVALUATION_ITEM_COUNTS), save=run_path, concurrency=16
        )
    show_table(baseline.format_rows())
    print(report.compare(baseline).format_summary())


def evaluate_format(item_counts, prompt_format, orders=1):
    with levsgl.load(calibration=False, prompt_format=prompt_format) as decider:
        run_path = RUN_DIRECTORY / f"{prompt_format}{'-orders' * (orders > 1)}.jsonl"
        report = levsgl.evaluate(
            decider, read_items(item_counts), save=run_path, orders=orders, concurrency=16
        )
    show_table(report.format_rows(), f"{prompt_format}, {orders} order(s)")
    return report


def compare_with_default(tasks, prompt_format, orders=1):
    item_counts = dict.fromkeys(tasks, COMPARISON_ITEM_COUNT)
    baseline = evaluate_format(item_counts, "default")
    print(evaluate_format(item_counts, prompt_format, orders).compare(baseline).format_summary())


def fit_shipped_profile():
    """Fit the profile that ships with the default model, and overwrite its file."""
    items = read_items(EVALUATION_ITEM_COUNTS | MANY_OPTION_ITEM_COUNTS)
    with levsgl.load(calibration=False) as decider:
        calibration_result = levsgl.calibrate(
            decider, items, save=DEFAULT_RUN_PATH, per_question=False
        )
    show_table(calibration_result.format_rows())
    noise_floor = fmean(map(estimate_ece_noise_floor, calibration_result.after.groups.values()))
    print(f"a perfectly calibrated model's macro ECE at these sizes: {noise_floor:.3f}")
    print(
        "pooled ECE",
        compute_ece(calibration_result.before.observations),
        compute_ece(calibration_result.after.observations),
    )
    calibration_result.profile.save(SHIPPED_PROFILE_DIRECTORY / "smollm3-3b.json")


def evaluate_s1bench():
    paths = sorted((SHARED_DIRECTORY / "data/s1bench").glob("*.jsonl"))
    for calibration in (False, None):
        evaluate_default_model({f"s1bench/{path.stem}": 12 for path in paths}, calibration)


def measure_layout_speed():
    items = read_items({"banking77": 20})
    for prompt_format, row_count in (("default", 3), ("questions-first", 20)):
        with levsgl.load(calibration=False, prompt_format=prompt_format) as decider:
            states = [item.state for item in items[:row_count]]
            seconds, _ = time_call(list, decider.map(states, items[0].questions))
            print(f"{prompt_format}: {row_count / seconds:.2f} rows/s")


def evaluate_many_options():
    evaluate_default_model(MANY_OPTION_ITEM_COUNTS, calibration=False)


BENCHMARKS = {
    "accuracy": compare_default_models,
    "wording": partial(compare_with_default, WORDING_TASKS, "sglang"),
    "profile": fit_shipped_profile,
    "s1bench": evaluate_s1bench,
    "orders": partial(compare_with_default, SHORT_TASKS, "default", orders=2),
    "layouts": partial(compare_with_default, SHORT_TASKS, "questions-first"),
    "layout-speed": measure_layout_speed,
    "many-options": evaluate_many_options,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="+", choices=BENCHMARKS)
    for name in parser.parse_args().benchmarks:
        BENCHMARKS[name]()
