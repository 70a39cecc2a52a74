"""Fits one question's temperature and per-option bias, regularized toward a prior temperature."""

__lazy_modules__ = ["scipy.optimize", "scipy.special", "sklearn.model_selection"]

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.model_selection import GroupKFold

from levsgl.calibration.arrays import Array, Indices, Mask
from levsgl.calibration.model_selection import select_by_one_standard_error
from levsgl.calibration.observation import Observation, count_states
from levsgl.calibration.temperature import build_matrices

MIN_STATE_COUNT = 10
_MAX_FOLD_COUNT = 5


class _Prior(NamedTuple):
    """Standard deviations of zero-mean normal priors. Zero fixes the parameter."""

    log_temperature_std: float
    bias_std: float


# Ordered from the strongest regularization to the weakest.
_PRIORS = [_Prior(0.0, 0.0), *(_Prior(0.7, bias_std) for bias_std in (0.0, 0.3, 1.0, 3.0))]


class _Model(NamedTuple):
    """The differentiable form of `QuestionCalibration.compute_probabilities`."""

    is_labelled: Mask
    general_temperature: float

    def predict(self, logprobs: Array, temperature: float, bias: Array) -> tuple[Array, Array]:
        """Return the labelled options' logprobs, and the same normalized over those options."""
        conditional_logprobs = log_softmax(
            logprobs[:, self.is_labelled] / temperature + bias, axis=1
        )
        if self.is_labelled.all():
            return conditional_logprobs, conditional_logprobs
        unbiased = log_softmax(logprobs / max(temperature, self.general_temperature), axis=1)
        log_mass = np.logaddexp.reduce(unbiased[:, self.is_labelled], axis=1, keepdims=True)
        return conditional_logprobs + log_mass, conditional_logprobs

    def compute_scale_gradient(
        self, logprobs: Array, temperature: float, residuals: Array
    ) -> float:
        """Return the derivative of the loss with respect to log(1 / `temperature`)."""
        logits = logprobs / temperature
        labelled_logits = logits[:, self.is_labelled]
        gradient = (residuals * labelled_logits).sum()
        if temperature > self.general_temperature and not self.is_labelled.all():
            gradient += (softmax(logits, axis=1) * logits).sum()
            gradient -= (softmax(labelled_logits, axis=1) * labelled_logits).sum()
        return float(gradient)


class BiasFit(NamedTuple):
    temperature: float
    bias: list[float]
    held_out_logprobs: Array
    """Cross-validated, and normalized over the labelled options."""


def split_into_folds(observations: Sequence[Observation]) -> list[tuple[Indices, Indices]]:
    """Return the train and test indices of up to 5 folds, grouped by state."""
    groups = [observation.group for observation in observations]
    fold_count = min(_MAX_FOLD_COUNT, count_states(observations))
    return list(GroupKFold(fold_count).split(groups, groups=groups))


def find_labelled_options(observations: Sequence[Observation]) -> Mask:
    """Return whether each option of one question has a label in `observations`."""
    return np.sum([observation.target for observation in observations], axis=0) > 0


def fit_question(
    observations: Sequence[Observation], prior_temperature: float, general_temperature: float
) -> BiasFit:
    """Return the temperature and the bias of each option, under a cross-validated prior.

    The absence of an option from a sample does not show that the model overrates it. So such an
    option gets no bias, and no temperature below `general_temperature`.
    """
    logprobs, targets = build_matrices(observations)
    model = _Model(find_labelled_options(observations), general_temperature)
    option_biases = np.zeros(logprobs.shape[1])
    if model.is_labelled.sum() == 1:  # Any fit would only push the other options toward zero.
        return BiasFit(general_temperature, option_biases.tolist(), np.zeros((len(logprobs), 1)))
    targets = targets[:, model.is_labelled]
    losses = np.zeros((len(_PRIORS), len(logprobs)))
    held_out_logprobs = np.zeros((len(_PRIORS), *targets.shape))
    for train_indices, test_indices in split_into_folds(observations):
        for prior_index, prior in enumerate(_PRIORS):
            temperature, bias = _fit_with_prior(
                model, logprobs[train_indices], targets[train_indices], prior_temperature, prior
            )
            predictions, held_out_logprobs[prior_index, test_indices] = model.predict(
                logprobs[test_indices], temperature, bias
            )
            losses[prior_index, test_indices] = -(targets[test_indices] * predictions).sum(axis=1)
    prior_index = select_by_one_standard_error(losses)
    temperature, bias = _fit_with_prior(
        model, logprobs, targets, prior_temperature, _PRIORS[prior_index]
    )
    option_biases[model.is_labelled] = bias
    return BiasFit(temperature, option_biases.tolist(), held_out_logprobs[prior_index])


def _fit_with_prior(
    model: _Model, logprobs: Array, targets: Array, prior_temperature: float, prior: _Prior
) -> tuple[float, Array]:
    """Return the maximum a posteriori temperature, and the bias of each labelled option."""
    centered_logprobs = logprobs - logprobs.mean(axis=1, keepdims=True)

    def convert_parameters(parameters: Array) -> tuple[float, Array]:
        # `parameters` are in units of the prior's standard deviations: a unit L2 penalty.
        temperature = prior_temperature * float(np.exp(prior.log_temperature_std * parameters[0]))
        return temperature, prior.bias_std * parameters[1:]

    def compute_loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        temperature, bias = convert_parameters(parameters)
        predictions, conditional_logprobs = model.predict(centered_logprobs, temperature, bias)
        residuals = np.exp(conditional_logprobs) - targets
        scale_gradient = model.compute_scale_gradient(centered_logprobs, temperature, residuals)
        gradient = np.append(
            -prior.log_temperature_std * scale_gradient, prior.bias_std * residuals.sum(axis=0)
        )
        return -(targets * predictions).sum() + parameters @ parameters / 2, gradient + parameters

    parameter_count = 1 + targets.shape[1]
    optimization_result = minimize(
        compute_loss_and_gradient,
        np.zeros(parameter_count),
        jac=True,
        bounds=[(-12, 12)] * parameter_count,
    ).x
    return convert_parameters(optimization_result)
