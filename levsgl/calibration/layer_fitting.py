"""Fits one question at one layer: a temperature and a bias, and a head if that is better."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from levsgl.calibration.calibrator import TemperatureScaling
from levsgl.calibration.head_fitting import MIN_HEAD_STATE_COUNT, fit_head
from levsgl.calibration.model_selection import select_by_one_standard_error
from levsgl.calibration.observation import Observation, merge_states
from levsgl.calibration.per_question import find_labelled_options, fit_question
from levsgl.calibration.question_calibration import QuestionCalibration
from levsgl.calibration.temperature import (
    ScalingsByQuestionType,
    build_matrices,
    fit_temperature_scalings,
)


class LayerFit(NamedTuple):
    calibration: QuestionCalibration
    held_out_states: list[Observation]
    """One observation per training state, with cross-validated probabilities."""


def fit_layer(
    rows: Sequence[Observation], layer: int, scalings: ScalingsByQuestionType
) -> LayerFit:
    """Fit the outputs at `layer` of `rows`, which are of one question."""
    rows = [row.select_layer(layer) for row in rows]
    question, states, is_labelled = (
        rows[0].question,
        merge_states(rows),
        find_labelled_options(rows),
    )
    general_temperature, prior_temperature = (
        source.get(question.type, TemperatureScaling()).get_temperature(len(question.options))
        for source in (scalings, fit_temperature_scalings(rows, scalings))
    )
    bias_fit = fit_question(rows, prior_temperature, general_temperature)
    row_indices = {row.group: index for index, row in reversed(list(enumerate(rows)))}
    logprobs = bias_fit.held_out_logprobs[[row_indices[state.group] for state in states]]
    head = None
    if (
        len(states) >= MIN_HEAD_STATE_COUNT
        and is_labelled.sum() > 1
        and all(state.hidden_state is not None for state in states)
    ):
        head_fit = fit_head(states, bias_fit, is_labelled)
        targets = build_matrices(states)[1][:, is_labelled]
        losses = -(targets * np.array([logprobs, head_fit.held_out_logprobs])).sum(axis=-1)
        if select_by_one_standard_error(losses):
            head, logprobs = head_fit
    would_suppress = bias_fit.temperature < general_temperature and not is_labelled.all()
    calibration = QuestionCalibration(
        name=rows[0].name,
        label_count=len(states),
        temperature=bias_fit.temperature,
        bias=bias_fit.bias,
        unlabelled_indices=tuple(np.flatnonzero(~is_labelled).tolist()),
        unlabelled_temperature=general_temperature if would_suppress else None,
        head=head,
    )
    logits = np.zeros((len(states), len(is_labelled)))
    logits[:, is_labelled] = logprobs
    held_out_states = [
        replace(state, probabilities=calibration.normalize_logits(row, state.logprobs))
        for state, row in zip(states, logits.tolist(), strict=True)
    ]
    return LayerFit(calibration, held_out_states)
