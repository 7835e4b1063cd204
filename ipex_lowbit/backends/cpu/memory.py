"""Allocates memory for weights, which decoding reads from end to end for every token."""

import contextlib
import ctypes
import mmap
import sys

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def advise(start: int, size: int, advice: str) -> None:
    """Calls madvise on the whole pages inside a range. It is only a hint, and does nothing outside Linux."""
    first, end = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE, (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
    if _libc is not None and first < end:
        with contextlib.suppress(AttributeError):
            _libc.madvise(ctypes.c_void_p(first), ctypes.c_size_t(end - first), getattr(mmap, advice))


def empty_weight(shape: tuple[int, ...], dtype: torch.dtype = torch.uint8) -> Tensor:
    """Allocates a tensor on huge pages where the system has them, which saves TLB misses."""
    with torch.inference_mode(False):
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= _HUGE_PAGE:
        advise(tensor.data_ptr(), tensor.nbytes, "MADV_HUGEPAGE")
    return tensor
