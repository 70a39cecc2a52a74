"""Launch parameters and buffer uploads that the Triton kernels share."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MIN_DOT_SIZE = 16
_MAX_STAGE_COUNT = 3


def copy_to_buffer(buffer: Tensor, array: NDArray[np.integer]) -> None:
    """Copy `array` to the first rows of `buffer`, without waiting for the device."""
    dtype = np.int32 if buffer.dtype == torch.int32 else np.int64
    source = torch.from_numpy(np.ascontiguousarray(array, dtype))
    buffer[: len(array)].copy_(source, non_blocking=True)


def get_block_size(element_count: int) -> int:
    """Return the smallest block of at least `element_count` elements that `tl.dot` accepts."""
    return max(_MIN_DOT_SIZE, 1 << (element_count - 1).bit_length())


def get_dot_precision(dtype: torch.dtype) -> str:
    """Return the precision for float32 operands of `tl.dot`, in a model of `dtype`."""
    return "tf32x3" if dtype == torch.float32 else "tf32"


def get_stage_count(operand: Tensor, fixed_bytes: int, stage_bytes: int) -> int:
    """Return how many pipeline stages of `stage_bytes` fit in shared memory with `fixed_bytes`."""
    if not operand.is_cuda or operand.dtype == torch.float32:
        return 1
    shared_memory_bytes = torch.cuda.get_device_properties(
        operand.device
    ).shared_memory_per_block_optin
    return max(
        1, min(_MAX_STAGE_COUNT, int(shared_memory_bytes - fixed_bytes - 8192) // stage_bytes)
    )
