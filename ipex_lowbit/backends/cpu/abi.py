"""The numbers, layouts and statuses of csrc/api.h. Every address that native code gets passes through here."""

import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...errors import Unsupported
from ...formats import FORMATS
from ...formats.base import NotFinite
from ...state.codecs import CODECS

VERSION = 2
LEVELS = ("portable", "avx2", "avx-vnni", "avx512-vnni")
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
MASK_DTYPES = {**DTYPES, torch.bool: 3}
FORMAT_NUMBERS = {name: number for number, name in enumerate(FORMATS, 1)}
CACHE_NUMBERS = {name: number for number, name in enumerate(CODECS)}
OUT_OF_MEMORY, NOT_FINITE, TOO_LARGE, BAD_INDEX = -1, -2, -3, -15
REFUSALS = {
    -4: "the instruction set is unknown, or this build or CPU lacks it",
    -5: "the thread count is not between 1 and 4096",
    -6: "a weight format is unknown, or has no such kernel",
    -7: "a dtype is unknown",
    -8: "the cache format is unknown",
    -9: "a norm is of an unknown kind",
    -10: "the activation is unknown",
    -11: "the gate is of an unknown kind",
    -12: "a flag is neither 0 nor 1, or cross attention is causal",
    -13: "a size is out of range, or does not fit the other sizes",
    -14: "the step is not where this thread paused, or another call, such as a signal handler's, came in between",
    BAD_INDEX: "a token id or a channel number is out of range",
    -16: "a required pointer is null",
}
PLAIN = (Tensor, nn.Parameter)

LINEAR = struct.Struct("9q")
CALL = struct.Struct("30q")
NO_ARRAY = (0, 0)


def _not_in_host_memory(tensor: Tensor) -> Unsupported:
    return Unsupported(f"a {type(tensor).__name__} on {tensor.device} is not in plain host memory")


def alias(tensor: Tensor) -> Tensor:
    """A second tensor on the same storage, which keeps its memory, shape and dtype whatever is assigned to the first.

    `data` makes it without releasing the GIL, so unlike `detach()` it cannot meet another thread's assignment halfway.
    """
    try:
        if type(tensor) in PLAIN:
            return tensor.data
    except RuntimeError:  # Under vmap a tensor has no data.
        pass
    raise _not_in_host_memory(tensor)


def address(tensor: Tensor) -> int:
    """Of a tensor whose elements lie in host memory just as they read."""
    try:
        where = tensor.data_ptr() if type(tensor) in PLAIN and tensor.is_cpu and not tensor.is_neg() else 0
    except RuntimeError:  # Under vmap a tensor has no storage.
        where = 0
    if where < 4096 or where % tensor.element_size():
        raise _not_in_host_memory(tensor)
    return where


def array(tensor: Tensor | None, shape: Sequence[int] | None = None) -> tuple[int, int]:
    if tensor is None:
        return NO_ARRAY
    if tensor.dtype not in DTYPES or not tensor.is_contiguous() or (shape is not None and tensor.shape != shape):
        raise Unsupported(
            f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} is not the contiguous floats expected"
        )
    return address(tensor), DTYPES[tensor.dtype]


def run_block(run: Callable[..., int], block: bytes, call: bytes) -> None:
    threads = torch.get_num_threads()
    resume_block(run, threads, block, call, run(threads, block, call, 0))


def resume_block(run: Callable[..., int], threads: int, block: bytes, call: bytes, step: int) -> None:
    """Goes on from what the core answered last."""
    while step > 0:  # Python takes Ctrl-C between the parts of a long call.
        step = run(threads, block, call, step)
    if step:
        check(step)


def check(status: int) -> None:
    """Raises for every status but success."""
    if status == OUT_OF_MEMORY:
        raise MemoryError("The native core could not allocate its scratch memory.")
    if status == NOT_FINITE:
        raise NotFinite
    if status:
        reason = REFUSALS.get(status, f"it gave the status {status}")
        raise (IndexError if status == BAD_INDEX else ValueError)(f"The native core refused a call: {reason}.")
