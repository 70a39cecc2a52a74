"""Collects a question's outputs over its option orders and layers, and calibrates them once."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from levsgl.calibration.calibrator import Calibrator
from levsgl.calibration.question_forms import get_option_indices
from levsgl.errors import RequestError
from levsgl.protocol.layer_output import HiddenState, LayerOutput, LayerOutputs
from levsgl.protocol.request import Question
from levsgl.protocol.response import Answer
from levsgl.protocol.trace import Branch
from levsgl.utils.numeric import log_softmax, softmax


class QuestionScores:
    """`probabilities` is empty until every order of every layer that it needs has been added."""

    def __init__(
        self,
        name: str,
        question: Question,
        calibrator: Calibrator,
        order_count: int = 1,
        parent: "QuestionScores | None" = None,
        recorded_layers: Sequence[int] | None = None,
    ) -> None:
        """Unless `recorded_layers` is None, those layers are read too, all with hidden states."""
        self.parent = parent
        """The scores of the question that this one is a part of."""
        self.name = name
        self.question = question
        self.order_count = order_count
        self.outputs: LayerOutputs = {}
        """The uncalibrated means over the orders, with logprobs in `question.options` order."""
        self.probabilities: list[float] = []
        self._recorded_layers = recorded_layers
        self._order_outputs: list[LayerOutputs] = []
        self._branches: list[Branch] = []
        self._set_calibrator(calibrator)
        is_fitted = self.calibration_kind == "labels"
        self.prompt_question = calibrator.get_fitted_form(question) if is_fitted else question
        """The form of `question` that the model sees: the one that its fit was made on."""

    def _set_calibrator(self, calibrator: Calibrator) -> None:
        calibrator.check_effort(self.name, self.question)
        self._calibrator = calibrator
        self.calibration_kind = calibrator.get_calibration_kind(self.question)
        match = self.calibration_kind == "labels" and calibrator.find_match(self.question)
        fit = match.calibration if match else None
        self.needs_hidden_state = self._recorded_layers is not None or bool(fit and fit.has_head)
        self.has_early_exit = bool(fit and fit.early_exit)
        self._select_layer()

    def _select_layer(self) -> None:
        """Set `layer` to the one to read next or, with `probabilities`, to the one that answers."""
        missing_layers = [x for x in self._recorded_layers or () if x not in self.outputs]
        if missing_layers:
            self.layer = missing_layers[0]
        else:
            self.layer, probabilities = self._calibrator.predict(self.question, self.outputs)
            self.probabilities = probabilities or []

    @property
    def logprobs(self) -> list[float]:
        return self.outputs[self.layer].logprobs

    def get_option_indices(self, prompt_order: Sequence[int]) -> Sequence[int]:
        """Convert `prompt_order` from indices of `prompt_question`'s options to `question`'s."""
        if self.prompt_question is self.question:
            return prompt_order
        indices = get_option_indices(self.question, self.prompt_question)
        return [indices[index] for index in prompt_order]

    def discard_question_fit(self) -> None:
        """Use the general calibration, or raise `RequestError` if the answer needs the fit."""
        if self.question.x_max_error is not None or self.question.x_coverage is not None:
            raise RequestError(
                f"question {self.name!r} asks for a guarantee, but the program changed the prompt "
                "that it was certified on; ask it directly after levsgl.read, with no other text "
                "or question before it in its branch"
            )
        self._set_calibrator(self._calibrator.model_copy(update={"questions": {}}))

    def add_order(self, outputs: LayerOutputs, branch: Branch) -> None:
        """Add one order's `outputs`. The calibrated probabilities are recorded in `branch`."""
        self._branches.append(branch)
        self._order_outputs.append(outputs)
        if len(self._order_outputs) < self.order_count:
            return
        order_outputs, self._order_outputs = self._order_outputs, []
        if self.order_count > 1:
            outputs = {x: _average_outputs([o[x] for o in order_outputs]) for x in outputs}
        self._add_outputs(outputs)

    def add_parts(self, parts: Sequence["QuestionScores"], logprobs: list[float] | None) -> None:
        """Add the mean hidden states of `parts`, the first wave of a question's plan.

        `logprobs` are the plan's result, in the option order of `prompt_question`. An exit runs
        only the first wave, so its logprobs are uniform.
        """
        uniform_logprobs = log_softmax([0.0] * len(self.question.options))
        outputs = {
            layer: LayerOutput(
                uniform_logprobs, _average_hidden_states([part.outputs[layer] for part in parts])
            )
            for layer in parts[0].outputs
        }
        if logprobs:
            indices = self.get_option_indices(range(len(logprobs)))
            logprobs = [logprob for _, logprob in sorted(zip(indices, logprobs, strict=True))]
            outputs[self.layer] = outputs[self.layer]._replace(logprobs=logprobs)
        self._add_outputs(outputs)

    def _add_outputs(self, outputs: LayerOutputs) -> None:
        self.outputs |= outputs
        if self.parent:
            self.layer = self.parent.layer
            self.probabilities = softmax(self.logprobs)
        else:
            self._select_layer()
        for order_branch in self._branches:
            order_branch.calibrated = self.probabilities

    def build_answer(self) -> Answer:
        """Return the typed answer for `probabilities`, with any requested guarantees."""
        return self._calibrator.build_answer(self.question, self.probabilities, self.layer)


def _average_outputs(outputs: Sequence[LayerOutput]) -> LayerOutput:
    columns = zip(*(output.logprobs for output in outputs), strict=True)
    return LayerOutput(list(map(fmean, columns)), _average_hidden_states(outputs))


def _average_hidden_states(outputs: Sequence[LayerOutput]) -> HiddenState | None:
    vectors = [output.hidden_state for output in outputs if output.hidden_state is not None]
    return np.mean(vectors, axis=0, dtype=np.float32).astype(np.float16) if vectors else None
