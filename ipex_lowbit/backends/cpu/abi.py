"""Checks each address that goes to native code, and turns the statuses that come back into exceptions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ...errors import Unsupported
from ...formats.base import NotFinite
from . import header

PLAIN = (Tensor, nn.Parameter)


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
    """Returns where a tensor starts, provided that its elements lie in host memory just as they read."""
    try:
        where = tensor.data_ptr() if type(tensor) in PLAIN and tensor.is_cpu and not tensor.is_neg() else 0
    except RuntimeError:  # Under vmap a tensor has no storage.
        where = 0
    if where < 4096 or where % tensor.element_size():
        raise _not_in_host_memory(tensor)
    return where


def array(tensor: Tensor | None, owners: list[Any], shape: Sequence[int] | None = None) -> header.Array:
    """Describes contiguous floats. An alias of them joins `owners`, and all is read from that alias."""
    if tensor is None:
        return header.Array()
    owners.append(tensor := alias(tensor))
    if tensor.dtype not in header.DTYPES or not tensor.is_contiguous() or (shape is not None and tensor.shape != shape):
        raise Unsupported(
            f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} is not the contiguous floats expected"
        )
    return header.Array(data=address(tensor), dtype=header.DTYPES[tensor.dtype])


def check(status: int) -> None:
    """Raises for every status but success."""
    if status == header.OUT_OF_MEMORY:
        raise MemoryError("The native core could not allocate its scratch memory.")
    if status == header.NOT_FINITE:
        raise NotFinite
    if status:
        reason = header.REFUSALS.get(status, f"it gave the status {status}")
        raise (IndexError if status == header.BAD_INDEX else ValueError)(f"The native core refused a call: {reason}.")
