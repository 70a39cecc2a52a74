"""Held-out accuracy against the number of labels, which shows whether more would help."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from levsgl.calibration.fitting import group_by_fingerprint
from levsgl.calibration.layer_fitting import fit_layer
from levsgl.calibration.observation import Observation, merge_states
from levsgl.calibration.per_question import MIN_STATE_COUNT
from levsgl.evaluation.metrics import compute_log_losses, get_correctness
from levsgl.protocol.layer_output import FINAL_LAYER

_MAX_POINT_COUNT = 5
_MIN_POINT_COUNT = 3


@dataclass(frozen=True)
class LearningCurve:
    name: str
    label_counts: list[int]
    """Ascending. Each is twice the previous one, and the last is all the states."""
    accuracies: list[float]
    log_losses: list[float]

    def format_summary(self) -> str:
        points = zip(self.label_counts, self.accuracies, self.log_losses, strict=True)
        return f"{self.name}, held-out accuracy (log loss) by label count: " + ", ".join(
            f"{count}: {accuracy:.2f} ({log_loss:.2f})" for count, accuracy, log_loss in points
        )


def compute_learning_curves(
    observations: Sequence[Observation], layer: int | None = None
) -> list[LearningCurve]:
    """Return a curve for each question with 40 states, at `layer` or the deepest that all have."""
    curves = []
    for rows in group_by_fingerprint(observations).values():
        states = merge_states(rows)
        counts = [len(states) >> shift for shift in reversed(range(_MAX_POINT_COUNT))]
        counts = [count for count in counts if count >= MIN_STATE_COUNT]
        common_layers = set.intersection(*(set(state.get_outputs()) for state in states))
        if len(counts) < _MIN_POINT_COUNT or not common_layers:
            continue
        random.Random(0).shuffle(states)
        states = [state.select_layer(layer or min(common_layers)) for state in states]
        if any(state.hidden_state is None for state in states):
            states = [replace(state, outputs={}, layer=FINAL_LAYER) for state in states]
        points = [_predict_held_out(states, count) for count in counts]
        accuracies = [float(get_correctness(point).mean()) for point in points]
        log_losses = [float(compute_log_losses(point).mean()) for point in points]
        curves.append(LearningCurve(rows[0].name, counts, accuracies, log_losses))
    return curves


def _predict_held_out(states: Sequence[Observation], label_count: int) -> list[Observation]:
    """Fit on the first `label_count` of `states`. Those get cross-validated probabilities."""
    calibration, predictions = fit_layer(states[:label_count], states[0].layer, {})
    return predictions + [
        replace(
            state,
            probabilities=calibration.compute_probabilities(state.logprobs, state.hidden_state),
        )
        for state in states[label_count:]
    ]
