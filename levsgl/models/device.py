"""Selects the torch device and the dtype that a model runs in."""

import platform

import torch

from levsgl.errors import ModelError, get_first_line

FLOAT_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
MIN_CPU_LOW_PRECISION_HIDDEN_SIZE = 1025
"""A model with a smaller hidden size gains little from bfloat16 or int8 on a CPU."""
# On x86, then on ARM and Apple silicon.
_BFLOAT16_CAPABILITIES = ("avx512_bf16", "amx_bf16", "bf16")


def has_native_cpu_bfloat16() -> bool:
    return any(map(torch.cpu.get_capabilities().get, _BFLOAT16_CAPABILITIES))


def has_onednn_operators() -> bool:
    """Whether torch has oneDNN's prepacked float and int8 matmuls, and the CPU is one for them."""
    return (
        platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and hasattr(torch.ops.onednn, "qlinear_pointwise")
    )


def select_device(name: str | None) -> torch.device:
    """Return the device `name`, or with None the first available of CUDA, MPS and the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ModelError(f"cannot use the device {name!r}: {get_first_line(error)}") from None


def select_float_dtype(name: str | None, device: torch.device, hidden_size: int) -> torch.dtype:
    """Return the dtype `name`, or with None the fastest one for `hidden_size` on `device`."""
    if name is None:
        if device.type == "cuda":
            return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
        is_bfloat16_faster = device.type == "mps" or (
            hidden_size >= MIN_CPU_LOW_PRECISION_HIDDEN_SIZE and has_native_cpu_bfloat16()
        )
        return torch.bfloat16 if is_bfloat16_faster else torch.float32
    if name not in FLOAT_DTYPES:
        raise ModelError(f"unknown dtype {name!r}; use one of {', '.join(FLOAT_DTYPES)}, int8")
    return FLOAT_DTYPES[name]
