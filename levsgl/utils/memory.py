"""Hints to Linux and glibc about which memory to keep."""

import ctypes
import mmap
import platform
import sys

_MADV_PAGEOUT = 21
_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3
# The size of a heap of a thread other than the main one.
_HEAP_BYTES = 64 * 2**20
MAX_RETAINED_BLOCK_BYTES = 62 * 2**20


def retain_freed_memory() -> None:
    """Make glibc reuse freed blocks of up to `MAX_RETAINED_BLOCK_BYTES`, not unmap them."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TOP_PAD, _HEAP_BYTES)
        # Before 2.35, glibc rejects more than half a heap.
        for threshold_bytes in (_HEAP_BYTES // 2, MAX_RETAINED_BLOCK_BYTES):
            libc.mallopt(_M_MMAP_THRESHOLD, threshold_bytes)


def page_out_memory(address: int, byte_count: int) -> None:
    """Ask Linux to reclaim a range that is no longer needed. Its contents stay valid."""
    if sys.platform == "linux":
        offset = address % mmap.PAGESIZE
        ctypes.CDLL(None).madvise(
            ctypes.c_void_p(address - offset), ctypes.c_size_t(byte_count + offset), _MADV_PAGEOUT
        )
