"""Explains why evidence cannot certify a guarantee, and estimates how many labels would."""

import math
from collections.abc import Mapping

from levsgl.calibration.conformal import SIGNIFICANCE_LEVEL, Evidence

type Conditions = Mapping[int | None, str]
"""The name of each option index that a guarantee is conditional on. None means all the rows."""

UNCONDITIONAL: Conditions = {None: ""}


def describe_error_shortfall(
    evidence: Evidence, training_count: int, max_error: float, conditions: Conditions
) -> str:
    """Return what `max_error` needs. `training_count` is the number of labels in the fit."""
    if scale := evidence.estimate_sample_scale(max_error, list(conditions)):
        return _format_label_count(evidence, training_count, scale)
    min_sample_size = math.ceil(
        math.log(SIGNIFICANCE_LEVEL / len(evidence.thresholds)) / math.log1p(-max_error)
    )
    if any(not evidence.get_sample(index).states for index in conditions):
        return _describe_small_sample(evidence, training_count, min_sample_size, conditions)
    error_rates = {}
    for index, name in conditions.items():
        counts = map(evidence.get_sample(index).count_errors, evidence.thresholds)
        error_rates[name] = min((errors / size for errors, size in counts if size), default=1.0)
    name = max(error_rates, key=error_rates.__getitem__)
    subject = f"option {name!r}" if name else "it"
    if error_rates[name] == 0:
        return _describe_small_sample(evidence, training_count, min_sample_size, conditions)
    return (
        f"{subject} has {error_rates[name]:.0%} error at best, so more labels are unlikely to help"
    )


def describe_coverage_shortfall(
    evidence: Evidence, training_count: int, coverage: float, conditions: Conditions
) -> str:
    """Return what `coverage` needs. `training_count` is the number of labels in the fit."""
    min_sample_size = math.ceil(round(coverage / (1 - coverage), 6))
    return _describe_small_sample(evidence, training_count, min_sample_size, conditions)


def _describe_small_sample(
    evidence: Evidence, training_count: int, min_sample_size: int, conditions: Conditions
) -> str:
    sizes = {name: len(evidence.get_sample(index).states) for index, name in conditions.items()}
    name = min(sizes, key=sizes.__getitem__)
    reason = f"option {name!r} has {sizes[name]} held-out labels and needs {min_sample_size:,}"
    if not sizes[name]:
        return reason
    if sizes[name] >= min_sample_size:
        return f"it needs {min_sample_size:,} held-out answers above one threshold, with no error"
    estimate = _format_label_count(evidence, training_count, min_sample_size / sizes[name])
    return f"{reason}; {estimate}" if name else estimate


def _format_label_count(evidence: Evidence, training_count: int, scale: float) -> str:
    missing_count = math.ceil((scale - 1) * (training_count + evidence.label_count))
    step = 10 ** max(0, len(str(missing_count)) - 2)
    return f"it takes about {math.ceil(missing_count / step) * step:,} more labels"
