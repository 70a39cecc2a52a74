"""A prediction with its label: the input of evaluation and calibration."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from statistics import fmean

from levsgl.protocol.layer_output import FINAL_LAYER, HiddenState, LayerOutput, LayerOutputs
from levsgl.protocol.request import Question

MIN_PROBABILITY = 1e-6
"""The lower bound applied before a logarithm, because servers that round can report zero."""


@dataclass(frozen=True, slots=True)
class Observation:
    """One question on one state. The lists follow the order of `question.options`."""

    task: str
    name: str
    """The question's name."""
    question: Question
    group: str
    """The state's key. A group is never split between a training and a test set."""
    logprobs: list[float]
    """Uncalibrated label logprobs."""
    target: list[float]
    """The label as a distribution."""
    probabilities: list[float]
    id: str = ""
    """The item's id."""
    key: str = ""
    """The hash of the state and the question, which identifies the answer in a saved run."""
    latency_seconds: float = 0.0
    """The request's latency, or 0 if it was not timed."""
    is_model_labelled: bool = False
    """Whether a model wrote `target`. Such a label never backs a guarantee."""
    outputs: LayerOutputs = field(default_factory=dict, compare=False, repr=False)
    """The layers that were read. Empty if `logprobs` is all that is known."""
    layer: int = FINAL_LAYER
    """The layer that gave `probabilities`."""
    is_selected: bool = False
    """Whether the row was selected for its content, and so cannot back a guarantee."""
    is_abstained: bool | None = None
    """None unless the question has `x_max_error`."""

    @property
    def hidden_state(self) -> HiddenState | None:
        return self.get_outputs()[self.layer].hidden_state

    def get_outputs(self) -> LayerOutputs:
        return self.outputs or {FINAL_LAYER: LayerOutput(self.logprobs)}

    def select_layer(self, layer: int) -> "Observation":
        """Return a copy whose `logprobs` and `hidden_state` are those of `layer`."""
        if layer == self.layer:
            return self
        return replace(self, logprobs=self.get_outputs()[layer].logprobs, layer=layer)

    @property
    def true_label(self) -> int:
        return self.target.index(max(self.target))

    @property
    def predicted_label(self) -> int:
        return self.probabilities.index(max(self.probabilities))

    @property
    def is_correct(self) -> bool:
        return self.predicted_label == self.true_label


def merge_states(observations: Iterable[Observation]) -> list[Observation]:
    """Return one observation per state of a question, with the mean of its targets."""
    rows_by_group = defaultdict(list)
    for observation in observations:
        rows_by_group[observation.group].append(observation)
    return [
        replace(rows[0], target=list(map(fmean, zip(*(o.target for o in rows), strict=True))))
        if len(rows) > 1
        else rows[0]
        for _, rows in sorted(rows_by_group.items())
    ]


def count_states(observations: Iterable[Observation]) -> int:
    """Return the number of distinct states in `observations`."""
    return len({observation.group for observation in observations})
