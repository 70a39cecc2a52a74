"""Ridge regression, with its penalty selected by exact leave-one-out error.

It gives the results of scikit-learn's `RidgeCV`. With more rows than features, that repeats its
largest matrix product for each penalty, and takes five times as long.
"""

from typing import NamedTuple

import numpy as np

from levsgl.calibration.arrays import Array


class RidgeFit(NamedTuple):
    weights: Array
    """[targets, features]"""
    intercept: Array
    held_out_predictions: Array


def fit_ridge(features: Array, targets: Array, penalties: Array) -> RidgeFit:
    """Fit `targets` on `features`, whose columns have a mean of zero."""
    eigenvalues, components = _compute_principal_components(features)
    intercept = targets.mean(axis=0)
    centred_targets = targets - intercept
    projections = components.T @ centred_targets
    shrinkages = 1 / (eigenvalues + penalties[:, None])
    residuals = centred_targets - components @ (shrinkages[..., None] * projections)
    leverages = 1 / len(targets) + shrinkages @ (components**2).T
    held_out_residuals = residuals / (1 - leverages[..., None])
    index = (held_out_residuals**2).sum(axis=(1, 2)).argmin()
    weights = residuals[index].T @ features / penalties[index]
    return RidgeFit(weights, intercept, targets - held_out_residuals[index])


def _compute_principal_components(features: Array) -> tuple[Array, Array]:
    """Return the eigenvalues and each row's coordinates, from the smaller Gram matrix."""
    if len(features) > features.shape[1]:
        eigenvalues, eigenvectors = np.linalg.eigh(features.T @ features)
        return eigenvalues, features @ eigenvectors
    eigenvalues, eigenvectors = np.linalg.eigh(features @ features.T)
    return eigenvalues, eigenvectors * np.sqrt(eigenvalues.clip(0))
