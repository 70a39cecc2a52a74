"""Fits a `LinearHead` in two stages.

Ridge regression maps hidden states to labels, and gives exact leave-one-out predictions for every
penalty from one eigendecomposition. A small logistic regression then weighs those predictions
against the label logits, which calibrates the sum.
"""

__lazy_modules__ = ["scipy.optimize", "scipy.special"]

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from levsgl.calibration.arrays import Array, Mask
from levsgl.calibration.linear_head import LinearHead
from levsgl.calibration.observation import Observation
from levsgl.calibration.per_question import BiasFit, split_into_folds
from levsgl.calibration.ridge import fit_ridge
from levsgl.calibration.temperature import build_matrices
from levsgl.utils.array_encoding import encode_array

MIN_HEAD_STATE_COUNT = 20
# Relative to the hidden size, which is about the squared norm of a standardized vector.
_RIDGE_PENALTIES = np.geomspace(0.01, 10, 7)
# Of the median variance. Standardizing a nearly constant feature would amplify its rounding.
_VARIANCE_FLOOR = 0.25
# The normal priors of the weights of the label logits, the ridge scores and a Score's distances.
_PRIOR_MEANS, _PRIOR_STDS = np.array([0.5, 0.0, 0.0]), np.array([0.5, 6.0, 2.0])
_BIAS_PRIOR_STD = 0.5


class HeadFit(NamedTuple):
    head: LinearHead
    held_out_logprobs: Array
    """Cross-validated, and normalized over the labelled options."""


def fit_head(states: Sequence[Observation], bias_fit: BiasFit, is_labelled: Mask) -> HeadFit:
    """Fit a head on one observation per state, on top of `bias_fit`."""
    logprobs, targets = (matrix[:, is_labelled] for matrix in build_matrices(states))
    ridge_weights, ridge_bias, ridge_scores = _fit_standardized_ridge(states, targets)
    label_bias = np.array(bias_fit.bias)[is_labelled]
    # Up to a constant, -(level - expected level)² / 2 is linear in the ridge scores.
    levels = np.flatnonzero(is_labelled) * float(states[0].question.type == "score")
    levels = levels - levels.mean()
    features = np.stack(
        [
            logprobs / bias_fit.temperature + label_bias,
            ridge_scores,
            ridge_scores @ np.outer(levels, levels) - levels**2 / 2,
        ],
        axis=-1,
    )
    held_out_logprobs = np.empty_like(targets)
    for train_indices, test_indices in split_into_folds(states):
        weights, bias = _fit_logistic(features[train_indices], targets[train_indices])
        held_out_logprobs[test_indices] = log_softmax(features[test_indices] @ weights + bias, 1)
    (logit_weight, ridge_weight, level_weight), bias = _fit_logistic(features, targets)
    mixing = ridge_weight * np.eye(len(levels)) + level_weight * np.outer(levels, levels)
    head_weights = np.zeros((len(is_labelled), ridge_weights.shape[1]), np.float32)
    head_weights[is_labelled] = mixing @ ridge_weights
    head_bias = np.zeros(len(is_labelled))
    head_bias[is_labelled] = (
        bias + logit_weight * label_bias + mixing @ ridge_bias - level_weight * levels**2 / 2
    )
    head = LinearHead(
        logprob_weight=logit_weight / bias_fit.temperature,
        bias=head_bias.tolist(),
        weights=encode_array(head_weights),
    )
    return HeadFit(head, held_out_logprobs)


def _fit_standardized_ridge(
    states: Sequence[Observation], targets: Array
) -> tuple[Array, Array, Array]:
    """Return the weights and the bias for raw hidden states, and the leave-one-out predictions."""
    features = np.array([state.hidden_state for state in states], np.float64)
    means, variances = features.mean(axis=0), features.var(axis=0)
    scales = np.sqrt(variances + _VARIANCE_FLOOR * np.median(variances) + 1e-12)
    features -= means
    features /= scales
    penalties = _RIDGE_PENALTIES * features.shape[1]
    weights, intercept, predictions = fit_ridge(features, targets, penalties)
    weights /= scales
    return weights, intercept - weights @ means, predictions


def _fit_logistic(features: Array, targets: Array) -> tuple[Array, Array]:
    """Return non-negative weights of the last axis of `features`, and a bias for each option."""
    weight_count, option_count = len(_PRIOR_MEANS), targets.shape[1]
    features = features - features.mean(axis=1, keepdims=True)
    means = np.append(_PRIOR_MEANS, np.zeros(option_count))
    stds = np.append(_PRIOR_STDS, np.full(option_count, _BIAS_PRIOR_STD))

    def compute_loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        weights, bias = np.split(parameters, [weight_count])
        logprobs = log_softmax(features @ weights + bias, axis=1)
        residuals = np.exp(logprobs) - targets
        gradient = np.append(np.tensordot(residuals, features), residuals.sum(axis=0))
        deviations = (parameters - means) / stds
        loss = deviations @ deviations / 2 - (targets * logprobs).sum()
        return loss, gradient + deviations / stds

    # Leaving a row out biases its prediction against its label, so a negative weight would leak.
    bounds = [(0, None)] * weight_count + [(None, None)] * option_count
    parameters = minimize(compute_loss_and_gradient, means, jac=True, bounds=bounds).x
    return parameters[:weight_count], parameters[weight_count:]
