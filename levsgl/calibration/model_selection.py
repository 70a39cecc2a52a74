"""Model selection by held-out loss."""

import numpy as np

from levsgl.calibration.arrays import Array


def select_by_one_standard_error(losses: Array) -> int:
    """Return the index of the first model within one standard error of the lowest mean loss.

    `losses` has shape (model count, sample count), with the simplest model first.
    """
    excess_losses = losses - losses[losses.mean(axis=1).argmin()]
    standard_errors = excess_losses.std(axis=1) / np.sqrt(losses.shape[1])
    return int((excess_losses.mean(axis=1) <= standard_errors).argmax())
