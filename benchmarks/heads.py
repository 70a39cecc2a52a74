"""Reproduces the figures on linear heads and early exits. Hidden states are cached under runs/."""

import argparse
import random
import warnings
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial
from statistics import fmean, median

import numpy as np

import levsgl
from benchmarks.common import REPOSITORY_ROOT, time_call
from benchmarks.tasks import read_items
from levsgl.calibration.active_learning import select_states
from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.exit_fitting import get_candidate_depths, select_exit_depth
from levsgl.calibration.fitting import apply_calibrator, cross_validate_calibrator, fit_calibrator
from levsgl.calibration.per_question import split_into_folds
from levsgl.display.terminal import show_table
from levsgl.evaluation.collect import ObservationCollector
from levsgl.evaluation.learning_curve import compute_learning_curves
from levsgl.evaluation.metrics import (
    compute_ece,
    compute_log_losses,
    compute_mean_interval,
    estimate_ece_noise_floor,
    get_correctness,
)
from levsgl.program.exits import EFFORTS
from levsgl.prompt.filters import format_as_line
from levsgl.protocol.layer_output import FINAL_LAYER, LayerOutput
from tests.support.observations import simulate_observations

TASKS = ["sms-spam", "trec", "sst5", "ag-news", "stsb"]
ITEM_COUNT = 250
"""Five folds, so each fit has 200 labels."""
RUN_PATH = REPOSITORY_ROOT / "runs/heads.jsonl"


@cache
def collect_observations(decider, task):
    depths = get_candidate_depths(decider.engine.layer_count)
    collector = ObservationCollector(
        decider.with_profile(None), RUN_PATH, "auto", 1, 16, False, depths
    )
    return collector.collect_observations(read_items({task: ITEM_COUNT}))


def cross_validate(observations, predict, label_count):
    """Return `observations`, each predicted from `label_count` labels of the other folds."""
    predictions = list(observations)
    for train_indices, test_indices in split_into_folds(observations):
        train_indices = random.Random(0).sample(
            list(train_indices), min(label_count, len(train_indices))
        )
        train, test = (
            [observations[i] for i in indices] for indices in (train_indices, test_indices)
        )
        for index, prediction in zip(test_indices, predict(train, test), strict=True):
            predictions[index] = prediction
    return predictions


def fit_effort(decider, train, effort):
    depth = None
    if effort != "high":
        layer_count = decider.engine.layer_count
        depth = select_exit_depth(
            [train], {d: d / layer_count for d in get_candidate_depths(layer_count)}
        )
    general = decider.get_calibrator().general
    return fit_calibrator(train, Calibrator(effort=effort, general=general, exit_depth=depth))


def predict_with_levsgl(decider, train, test, effort="high", has_hidden_states=True):
    if not has_hidden_states:
        train = [replace(observation, outputs={}) for observation in train]
    return apply_calibrator(fit_effort(decider, train, effort), test)


def set_probabilities(test, classes, probabilities):
    rows = np.zeros((len(test), len(test[0].target)))
    rows[:, classes] = probabilities
    return [replace(o, probabilities=row) for o, row in zip(test, rows.tolist(), strict=True)]


def predict_with_logistic_regression(get_features, train, test):
    from sklearn.linear_model import LogisticRegressionCV

    train_features, test_features = get_features(train, test)
    with warnings.catch_warnings(action="ignore"):
        model = LogisticRegressionCV(Cs=np.logspace(-1, 4, 6), max_iter=300, scoring="neg_log_loss")
        model.fit(train_features, [observation.true_label for observation in train])
    return set_probabilities(test, model.classes_, model.predict_proba(test_features))


def get_tfidf_features(states, train, test):
    from sklearn.feature_extraction.text import TfidfVectorizer

    train_texts, test_texts = (
        [format_as_line(states[o.id]) for o in rows] for rows in (train, test)
    )
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    return vectorizer.fit_transform(train_texts), vectorizer.transform(test_texts)


@cache
def load_embedding_model():
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    return AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)


@cache
def embed_text(text):
    tokenizer, model = load_embedding_model()
    output = model(**tokenizer(text, return_tensors="pt", truncation=True, max_length=256))
    vector = output.last_hidden_state[0].mean(0).detach().numpy()
    return vector / np.linalg.norm(vector)


def get_embedding_features(states, train, test):
    def embed_state(state):
        if isinstance(state, str):
            return embed_text(state)
        first, second = map(embed_text, state.values())  # The usual features of a sentence pair.
        return np.concatenate([np.abs(first - second), first * second])

    return ([embed_state(states[o.id]) for o in rows] for rows in (train, test))


def predict_with_anyjev(train, test):
    """AnyJev 0.2's head on our hidden states. It selects its kind and layer from half depth."""
    from anyjev.heads import fit_head

    layers = [-1, *sorted(train[0].outputs)[3:]]
    train_features, test_features = (
        np.array([[o.outputs[layer].hidden_state for layer in layers] for o in rows], float)
        for rows in (train, test)
    )
    labels, option_count = [o.true_label for o in train], len(train[0].target)
    heads = [fit_head(train_features, labels, option_count, kind) for kind in ("lda", "ridge")]
    head = min(heads, key=lambda head: head.cv["oof_nll"])
    return set_probabilities(test, range(option_count), head.probs(test_features[:, head.layer]))


def compare_methods(decider, label_count, get_methods):
    """Print each method's accuracy by task, and its paired difference from the first method."""
    results = {}
    for task in TASKS:
        observations = collect_observations(decider, task)
        states = {item.id: item.state for item in read_items({task: ITEM_COUNT})}
        for name, predict in get_methods(states).items():
            results.setdefault(name, []).append(cross_validate(observations, predict, label_count))
    reference = next(iter(results.values()))
    rows = [
        [
            f"{label_count} labels",
            *TASKS,
            "macro",
            "95% of the difference",
            "log loss",
            "ECE",
            "floor",
        ]
    ]
    for name, tasks in results.items():
        correctness = np.array([get_correctness(task) for task in tasks])
        differences = correctness - np.array([get_correctness(task) for task in reference])
        figures = [
            fmean(compute_log_losses(task).mean() for task in tasks),
            fmean(map(compute_ece, tasks)),
            fmean(map(estimate_ece_noise_floor, tasks)),
        ]
        rows.append(
            [
                name,
                *(f"{value:.3f}" for value in [*correctness.mean(axis=1), correctness.mean()]),
                "{:+.3f} to {:+.3f}".format(*compute_mean_interval(differences.ravel())),
                *(f"{value:.3f}" for value in figures),
            ]
        )
    show_table(rows)
    return results


def measure_accuracy(decider):
    predict = partial(predict_with_levsgl, decider)
    methods = {"head": predict, "temperature and bias": partial(predict, has_hidden_states=False)}
    compare_methods(decider, 30, lambda _: methods)
    methods |= {effort: partial(predict, effort=effort) for effort in ("low", "auto")}
    results = compare_methods(decider, 200, lambda _: methods)
    for effort in ("low", "auto"):
        depths = [
            fmean(o.layer if o.layer > 0 else decider.engine.layer_count for o in task)
            for task in results[effort]
        ]
        print(f"{effort}: mean layers run, by task:", *(f"{depth:.1f}" for depth in depths))


def compare_peers(decider):
    """Needs anyjev 0.2.0 on the path: its later releases have no head."""

    def get_methods(states):
        fit = predict_with_logistic_regression
        return {
            "head": partial(predict_with_levsgl, decider),
            "TF-IDF": partial(fit, partial(get_tfidf_features, states)),
            "all-MiniLM-L6-v2": partial(fit, partial(get_embedding_features, states)),
            "AnyJev": predict_with_anyjev,
        }

    compare_methods(decider, 200, get_methods)


def compare_review(decider):
    """Label a pool of 200 in rounds of 20, by review's selection or at random; test on the rest."""
    for task in ("trec", "ag-news", "sms-spam"):
        observations = collect_observations(decider, task)
        for strategy in ("random", "review"):
            curves = [
                simulate_review(
                    [observations[i] for i in pool], [observations[i] for i in test], strategy, seed
                )
                for seed in range(3)
                for pool, test in split_into_folds(observations)
            ]
            print(task, strategy, *(f"{x:.3f}" for x in np.mean(curves, axis=0)), flush=True)


def simulate_review(pool, test, strategy, seed):
    """Return the accuracy on `test` after each round."""
    random.Random(seed).shuffle(pool)
    labelled, calibrator, accuracies = [], Calibrator(), []
    for _ in range(6):
        indices = range(20)
        if strategy == "review":
            states = [[observation] for observation in apply_calibrator(calibrator, pool)]
            indices = select_states(states, 20, bool(labelled), seed)
        labelled += [pool.pop(index) for index in sorted(indices, reverse=True)]
        calibrator = fit_calibrator(labelled, Calibrator())
        accuracies.append(get_correctness(apply_calibrator(calibrator, test)).mean())
    return accuracies


def measure_review_guarantee(decider):
    """Fit on 50 selected rows, certify on 100 random ones, and count errors on 50 fresh ones."""
    for task, max_error in (("trec", 0.2), ("ag-news", 0.2), ("sms-spam", 0.1)):
        answers, certified_count = [], 0
        for seed in range(20):
            rows = random.Random(seed).sample(collect_observations(decider, task), ITEM_COUNT)
            test, random_rows, pool = rows[:50], rows[50:150], rows[150:]
            indices = select_states([[row] for row in pool], 50, False, seed)
            selected_rows = [replace(pool[index], is_selected=True) for index in indices]
            calibrator = fit_calibrator(selected_rows + random_rows, Calibrator(), certify=1)
            [fit] = calibrator.questions.values()
            if (threshold := fit.evidence.find_threshold(max_error)) is not None:
                certified_count += 1
                answers += [
                    x
                    for x in apply_calibrator(calibrator, test)
                    if max(x.probabilities) >= threshold
                ]
        error = 1 - get_correctness(answers).mean() if answers else float("nan")
        coverage = len(answers) / (50 * certified_count or 1)
        print(
            f"{task}: {certified_count} of 20 certify {max_error}; "
            f"error {error:.3f}, coverage {coverage:.2f}"
        )


def measure_speed(decider):
    """Time whole requests on 6 further items of each task, with fits on its 250 labels."""
    seconds = defaultdict(float)
    for task in TASKS:
        observations = collect_observations(decider, task)
        calibrators = [fit_effort(decider, observations, effort) for effort in EFFORTS]
        fitted = decider.with_profile(
            levsgl.Profile(identity=decider.identity, calibrations=calibrators)
        )
        modes = {"no head": (decider, "high")} | {effort: (fitted, effort) for effort in EFFORTS}
        for item in read_items({task: ITEM_COUNT + 6})[ITEM_COUNT:]:
            for name, (answerer, effort) in modes.items():
                ask = partial(answerer.partitioned(name).system_one, effort=effort)
                seconds[name] += time_call(ask, item.state, item.questions)[0]
    for name, total in seconds.items():
        print(f"{name}: {total:.1f} s, {seconds['high'] / total:.2f} x as fast as high")
    # The difference between whole requests is below their noise, so this times cached ones.
    for name in ("no head", "high"):
        ask = partial(modes[name][0].system_one, item.state, item.questions)
        print(f"{name}, cached: {1000 * median(time_call(ask)[0] for _ in range(100)):.2f} ms")


def measure_fit_time(_):
    """Time all the fitting that `calibrate` does, on simulated hidden states of size 2,048."""
    generator = np.random.default_rng(0)
    centres = generator.normal(0, 0.1, (6, 2048))

    def fit(observations):
        fit_calibrator(observations, Calibrator())
        cross_validate_calibrator(observations, Calibrator())
        compute_learning_curves(observations)

    for label_count in (200, 2000, 20_000):
        observations = []
        for row in simulate_observations(label_count, 0, option_count=len(centres)):
            vector = np.float16(generator.normal(centres[row.true_label]))
            outputs = {FINAL_LAYER: LayerOutput(row.logprobs, vector)}
            observations.append(replace(row, outputs=outputs))
        print(f"{label_count} labels: {time_call(fit, observations)[0]:.1f} s", flush=True)


BENCHMARKS = {
    "collect": lambda decider: [collect_observations(decider, task) for task in TASKS],
    "accuracy": measure_accuracy,
    "peers": compare_peers,
    "review": compare_review,
    "review-guarantee": measure_review_guarantee,
    "speed": measure_speed,
    "fit-time": measure_fit_time,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS, nargs="+")
    with levsgl.load() as default_decider:
        for benchmark_name in parser.parse_args().benchmark:
            BENCHMARKS[benchmark_name](default_decider)
