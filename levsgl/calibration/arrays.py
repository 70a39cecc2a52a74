"""Aliases of the NumPy array types used in calibration and evaluation."""

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.float64]
type Mask = NDArray[np.bool_]
type Indices = NDArray[np.int64]
