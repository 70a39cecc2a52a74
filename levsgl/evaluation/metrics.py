"""Accuracy and calibration metrics of a set of observations."""

__lazy_modules__ = ["scipy.stats"]

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import bootstrap

from levsgl.calibration.arrays import Array, Indices
from levsgl.calibration.observation import MIN_PROBABILITY, Observation

_BIN_COUNT = 15
_RESAMPLE_COUNT = 1000
_MAX_BOOTSTRAP_BATCH_ELEMENTS = 2**14
_COVERAGES = (0.25, 0.5, 0.8)

type Interval = tuple[float, float]


@dataclass(frozen=True)
class ReliabilityBin:
    count: int
    probability: float
    """The mean top probability."""
    accuracy: float


@dataclass(frozen=True)
class EvaluationMetrics:
    """The field names are the keys that `levsgl eval --json` prints."""

    count: int
    """The number of observations."""
    accuracy: float
    majority: float
    """The accuracy of predicting each question's most frequent label."""
    log_loss: float
    brier: float
    ece: float
    """The expected calibration error, over 15 equal-width bins of the top probability."""
    mae: float | None
    """The mean absolute error of the expected level, or None if no question is a Score."""
    selective_accuracy: dict[str, float]
    """The accuracy on the 25%, 50% and 80% of observations with the highest top probability."""
    intervals: dict[str, Interval]
    """95% bootstrap confidence intervals, by metric name."""
    bins: list[ReliabilityBin]
    latency_ms: dict[str, float]
    """The percentiles `p50` and `p95`. Empty if no observation was timed."""


def get_accuracy_name(observations: Sequence[Observation]) -> str:
    """Return `agreement` if a model wrote any label of `observations`, or else `accuracy`."""
    return (
        "agreement"
        if any(observation.is_model_labelled for observation in observations)
        else "accuracy"
    )


def get_top_probabilities(observations: Sequence[Observation]) -> Array:
    return np.array([max(observation.probabilities) for observation in observations])


def get_correctness(observations: Sequence[Observation]) -> Array:
    """Return 1.0 for each correct prediction and 0.0 for each error."""
    return np.array([observation.is_correct for observation in observations], dtype=float)


def compute_log_losses(observations: Sequence[Observation]) -> Array:
    """Return the cross-entropy of each observation, in nats."""
    return np.array(
        [
            -np.log(np.maximum(observation.probabilities, MIN_PROBABILITY)) @ observation.target
            for observation in observations
        ]
    )


def compute_ece(observations: Sequence[Observation]) -> float:
    """Return the expected calibration error of the top probability."""
    return _compute_binned_error(get_top_probabilities(observations), get_correctness(observations))


def estimate_ece_noise_floor(observations: Sequence[Observation]) -> float:
    """Return the mean ECE of a perfectly calibrated model with the same top probabilities."""
    top_probabilities = get_top_probabilities(observations)
    simulated_correctness = (
        np.random.default_rng(0).random((200, len(observations))) < top_probabilities
    )
    return float(
        np.mean([_compute_binned_error(top_probabilities, row) for row in simulated_correctness])
    )


def compute_risk_coverage_curve(observations: Sequence[Observation]) -> Array:
    """Return the error rate of the `k` highest top probabilities, for each `k` from 1."""
    order = np.argsort(-get_top_probabilities(observations), kind="stable")
    errors = 1 - get_correctness(observations)[order]
    return np.cumsum(errors) / np.arange(1, len(errors) + 1)


def compute_mean_interval(values: Array) -> Interval:
    """Return the seeded 95% bootstrap confidence interval of the mean of `values`."""
    return _compute_interval(
        lambda resample_indices: values[resample_indices].mean(axis=-1), len(values)
    )


def compute_ratio_interval(numerators: Array, denominators: Array) -> Interval:
    """Return the seeded 95% bootstrap interval of the ratio of two sums, resampled in pairs."""
    return _compute_interval(
        lambda indices: numerators[indices].sum(axis=-1) / denominators[indices].sum(axis=-1),
        len(numerators),
    )


def compute_metrics(observations: Sequence[Observation]) -> EvaluationMetrics:
    """Return every metric of `observations`, which must not be empty."""
    observation_count = len(observations)
    top_probabilities = get_top_probabilities(observations)
    correctness = get_correctness(observations)
    log_losses = compute_log_losses(observations)
    brier_scores = np.array(
        [
            (np.subtract(observation.probabilities, observation.target) ** 2).sum()
            for observation in observations
        ]
    )
    level_errors = [
        abs(
            np.subtract(observation.probabilities, observation.target)
            @ np.arange(len(observation.target))
        )
        for observation in observations
        if observation.question.type == "score"
    ]
    risks = compute_risk_coverage_curve(observations)
    latencies_ms = [
        1000 * observation.latency_seconds
        for observation in observations
        if observation.latency_seconds
    ]

    def compute_resampled_eces(resample_indices: Indices) -> Array:
        return np.array(
            [
                _compute_binned_error(top_probabilities[row], correctness[row])
                for row in resample_indices
            ]
        )

    return EvaluationMetrics(
        count=observation_count,
        accuracy=float(correctness.mean()),
        majority=_compute_majority_accuracy(observations),
        log_loss=float(log_losses.mean()),
        brier=float(brier_scores.mean()),
        ece=_compute_binned_error(top_probabilities, correctness),
        mae=float(np.mean(level_errors)) if level_errors else None,
        selective_accuracy={
            f"{coverage:.0%}": float(1 - risks[max(0, round(coverage * observation_count) - 1)])
            for coverage in _COVERAGES
        },
        intervals={
            "accuracy": compute_mean_interval(correctness),
            "log_loss": compute_mean_interval(log_losses),
            "brier": compute_mean_interval(brier_scores),
            "ece": _compute_interval(compute_resampled_eces, observation_count),
        },
        bins=_build_reliability_bins(top_probabilities, correctness),
        latency_ms={
            f"p{percentile}": float(np.percentile(latencies_ms, percentile))
            for percentile in (50, 95)
            if latencies_ms
        },
    )


def _compute_interval(statistic: Callable[[Indices], Array], sample_size: int) -> Interval:
    """Return the seeded 95% percentile bootstrap interval of `statistic`.

    `statistic` maps indices of shape (resample count, `sample_size`) to one value per resample.
    """
    if sample_size == 1:  # SciPy requires two observations, and every resample of one is equal.
        value = float(statistic(np.zeros((1, 1), dtype=np.int64))[0])
        return value, value
    lower_bound, upper_bound = bootstrap(
        (np.arange(sample_size),),
        lambda resample_indices, axis: statistic(resample_indices),
        n_resamples=_RESAMPLE_COUNT,
        batch=max(1, _MAX_BOOTSTRAP_BATCH_ELEMENTS // sample_size),
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
    return float(lower_bound), float(upper_bound)


def _compute_majority_accuracy(observations: Sequence[Observation]) -> float:
    label_counts: dict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for observation in observations:
        label_counts[observation.task, observation.name][observation.true_label] += 1
    return sum(
        max(task_label_counts.values()) for task_label_counts in label_counts.values()
    ) / len(observations)


def _compute_binned_error(top_probabilities: Array, correctness: Array) -> float:
    bin_errors = np.bincount(
        _get_bin_indices(top_probabilities), top_probabilities - correctness, _BIN_COUNT
    )
    return float(np.abs(bin_errors).sum() / len(top_probabilities))


def _build_reliability_bins(top_probabilities: Array, correctness: Array) -> list[ReliabilityBin]:
    bin_indices = _get_bin_indices(top_probabilities)
    masks = (bin_indices == bin_index for bin_index in np.unique(bin_indices))
    return [
        ReliabilityBin(
            int(mask.sum()), float(top_probabilities[mask].mean()), float(correctness[mask].mean())
        )
        for mask in masks
    ]


def _get_bin_indices(top_probabilities: Array) -> Indices:
    return np.minimum((top_probabilities * _BIN_COUNT).astype(np.int64), _BIN_COUNT - 1)
