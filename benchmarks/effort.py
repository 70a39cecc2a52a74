"""Reproduces docs/effort.md: a trained adapter at both efforts, compared with its base model.

python -m benchmarks.effort accuracy ADAPTER
python -m benchmarks.effort speed ADAPTER
python -m benchmarks.effort second-stage ADAPTER TUNED_ADAPTER benchmarks/costs.json
"""

import argparse

import numpy as np

import levsgl
from benchmarks.common import SMALL_MODEL, read_workload, time_call
from benchmarks.tasks import read_items
from levsgl.display.terminal import show_table
from levsgl.evaluation.metrics import compute_mean_interval
from levsgl.evaluation.runs import RunSource, get_default_run_path
from levsgl.training.losses import get_cost
from levsgl.utils.files import read_json
from levsgl.workflows.benchmark import add_random_prefix

TRAINING_TASKS = dict.fromkeys(["ag-news", "trec", "sms-spam", "sst5"], 600)
HELD_OUT_TASKS = dict.fromkeys(["clinc-domain", "boolq", "paws", "stsb"], 100)
"""Item counts by task."""
EFFORTS = ("high", "low")


def evaluate_model(model, items, effort="high"):
    with levsgl.load(model) as decider:
        run_path = get_default_run_path(RunSource(decider.identity, effort, 1))
        return levsgl.evaluate(decider, items, save=run_path, effort=effort, concurrency=16)


def measure_accuracy(adapter_directory):
    for items in map(read_items, (TRAINING_TASKS, HELD_OUT_TASKS)):
        reports = {effort: evaluate_model(adapter_directory, items, effort) for effort in EFFORTS}
        reports["untrained"] = evaluate_model(SMALL_MODEL, items)
        for title, report in reports.items():
            show_table(report.format_rows(), title)
        print(reports["low"].compare(reports["high"]).format_summary(), flush=True)


def measure_speedup(adapter_directory):
    with levsgl.load(adapter_directory) as decider:
        for workload_name in ("short", "passage"):
            speedups = []
            for request in read_workload(workload_name):
                state, questions = add_random_prefix(request["state"]), request["questions"]
                seconds = {
                    effort: time_call(decider.system_one, state, questions, effort=effort)[0]
                    for effort in EFFORTS
                }
                speedups.append(seconds["high"] / seconds["low"])
            print(f"{workload_name}: low is {np.median(speedups):.2f} x as fast")


def measure_second_stage(adapter_directory, tuned_adapter_directory, costs_path):
    """Print the mean cost of the predictions without and with the second stage."""
    cost_matrix, items = read_json(costs_path), read_items(TRAINING_TASKS)

    def get_prediction_cost(observation):
        options = list(observation.question.options)
        true_option = options[observation.true_label]
        predicted_option = options[observation.predicted_label]
        return get_cost(cost_matrix, observation.name, true_option, predicted_option)

    for effort in EFFORTS:
        tuned_report = evaluate_model(tuned_adapter_directory, items, effort)
        baseline_report = evaluate_model(adapter_directory, items, effort)
        baseline_costs, tuned_costs = (
            np.array([get_prediction_cost(observation) for observation in report.observations])
            for report in (baseline_report, tuned_report)
        )
        lower_bound, upper_bound = compute_mean_interval(tuned_costs - baseline_costs)
        print(
            f"{effort}: cost {baseline_costs.mean():.3f} -> {tuned_costs.mean():.3f} "
            f"({lower_bound:+.3f} to {upper_bound:+.3f})"
        )
        summary = tuned_report.compare(baseline_report).format_summary()
        print(baseline_report, tuned_report, summary, sep="\n", flush=True)


BENCHMARKS = {
    "accuracy": measure_accuracy,
    "speed": measure_speedup,
    "second-stage": measure_second_stage,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("paths", nargs="+")
    args = parser.parse_args()
    BENCHMARKS[args.benchmark](*args.paths)
