"""Arrays as base64 text, for JSON files."""

import numpy as np
import pybase64
from numpy.typing import NDArray


def encode_array(array: NDArray[np.floating]) -> str:
    return pybase64.b64encode_as_string(array.tobytes())


def decode_array[T: np.floating](text: str, dtype: type[T]) -> NDArray[T]:
    """Return the read-only flat array in `text`. Raise `ValueError` if it is corrupt."""
    array = np.frombuffer(pybase64.b64decode(text, validate=True), dtype)
    if not (array.size and np.isfinite(array).all()):
        raise ValueError("the array is empty or has a non-finite value")
    return array
