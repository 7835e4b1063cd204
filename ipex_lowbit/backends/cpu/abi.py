"""The structs of csrc/api.h, as bytes. Every address that native code gets passes through here."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import Unsupported
from ...formats import FORMATS, Format
from ...formats.base import NotFinite
from ...kv.codecs import CODECS

VERSION = 1
LEVELS = ("portable", "avx2", "avx-vnni", "avx512-vnni")
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
MASK_DTYPES = {**DTYPES, torch.bool: 3}
FORMAT_NUMBERS = {name: number for number, name in enumerate(FORMATS, 1)}
CACHE_NUMBERS = {name: number for number, name in enumerate(CODECS)}
OUT_OF_MEMORY, NOT_FINITE, TOO_LARGE = -1, -2, -3
PLAIN = (Tensor, nn.Parameter)

LINEAR = struct.Struct("9q")
CALL = struct.Struct("30q")
NO_ARRAY = (0, 0)
NO_LINEAR = bytes(LINEAR.size)
_MOST_W8A8_COLUMNS = 2**31 // 128**2  # A row's sum stays in int32.


def fields(*values: int | float | bytes) -> bytes:
    return b"".join(
        each if isinstance(each, bytes) else struct.pack("d" if isinstance(each, float) else "q", each)
        for each in values
    )


def address(tensor: Tensor) -> int:
    """Of a tensor whose elements lie in host memory just as they read."""
    try:
        where = tensor.data_ptr() if type(tensor) in PLAIN and tensor.is_cpu and not tensor.is_neg() else 0
    except RuntimeError:  # Under vmap a tensor has no storage.
        where = 0
    if where < 4096 or where % tensor.element_size():
        raise Unsupported(f"a {type(tensor).__name__} on {tensor.device} is not in plain host memory")
    return where


def array(tensor: Tensor | None, shape: Sequence[int] | None = None) -> tuple[int, int]:
    if tensor is None:
        return NO_ARRAY
    if tensor.dtype not in DTYPES or not tensor.is_contiguous() or (shape is not None and tensor.shape != shape):
        raise Unsupported(
            f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} is not the contiguous floats expected"
        )
    return address(tensor), DTYPES[tensor.dtype]


def packed_matrix(format: Format, packed: Tensor, cols: int, bias: Tensor | None = None, *scales: int) -> bytes:
    rows = len(packed)
    return LINEAR.pack(
        FORMAT_NUMBERS[format.name], rows, cols, address(packed), 0, *array(bias, (rows,)), *(scales or (0, 0))
    )


def dense_matrix(weight: Tensor, bias: Tensor | None, shape: tuple[int, ...]) -> bytes:
    return LINEAR.pack(0, *shape, *array(weight, shape), *array(bias, shape[:1]), 0, 0)


def linear(module: Any) -> bytes:
    cols = module.in_features
    if type(module) is nn.Linear:
        return dense_matrix(module.weight, module.bias, (module.out_features, cols))
    scales = []
    if module.format_name == "w8a8":
        if cols > _MOST_W8A8_COLUMNS or {module.input_scale.dtype, module.static_scale.dtype} != {torch.float32}:
            raise Unsupported("a w8a8 linear is too wide, or its scales are not float32")
        scales = [array(module.input_scale, (cols,))[0], array(module.static_scale, (1,))[0]]
    return packed_matrix(module.format, module.packed(), cols, module.bias, *scales)


def run_block(run: Callable[..., int], block: bytes, call: bytes) -> None:
    threads = torch.get_num_threads()
    step = run(threads, block, call, 0)
    while step > 0:  # Python takes Ctrl-C between the parts of a long call.
        step = run(threads, block, call, step)
    if step:
        check(step)


def check(status: int) -> None:
    if status == OUT_OF_MEMORY:
        raise MemoryError("The native core could not allocate its scratch memory.")
    if status == NOT_FINITE:
        raise NotFinite
