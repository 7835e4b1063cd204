"""Matrices as the structures of csrc/api.h.

Another thread may replace a module's tensors at any time. So each tensor is read once, into an alias. Its shape, dtype
and address all come from that alias, and the `owners` of the outermost structure keep the alias's storage alive.
"""

from ctypes import addressof
from typing import Any

import torch
from torch import Tensor

from ...errors import Unsupported
from ...formats import PANEL, BlockFormat, Format
from ...spec.projections import adapters_of, base_of
from . import header
from .abi import address, alias, array

_MOST_W8A8_COLUMNS = 2**31 // 128**2  # A row's sum stays in int32.


def dense_matrix(weight: Tensor, bias: Tensor | None, shape: tuple[int, int]) -> header.Linear:
    made = header.Linear(format=header.DENSE, rows=shape[0], cols=shape[1], owners=[])
    made.weight, made.bias = array(weight, made.owners, shape), array(bias, made.owners, shape[:1])
    return made


def packed_matrix(
    format: Format,
    packed: Tensor,
    shape: tuple[int, int],
    bias: Tensor | None = None,
    w8a8_scales: tuple[Tensor, Tensor] | None = None,
) -> header.Linear:
    packed = alias(packed)
    if packed.shape != format.shape(*shape) or packed.element_size() != 1 or not packed.is_contiguous():
        raise Unsupported(f"a {packed.dtype} tensor of shape {tuple(packed.shape)} is no {format} matrix of {shape}")
    made = header.Linear(format=header.FORMAT_NUMBERS[format.name], rows=shape[0], cols=shape[1], owners=[packed])
    made.weight.data, made.bias = address(packed), array(bias, made.owners, shape[:1])
    if w8a8_scales is not None:
        per_channel, step = array(w8a8_scales[0], made.owners, shape[1:]), array(w8a8_scales[1], made.owners, (1,))
        if shape[1] > _MOST_W8A8_COLUMNS or {per_channel.dtype, step.dtype} != {header.DTYPES[torch.float32]}:
            raise Unsupported("a w8a8 linear is too wide, or its scales are not float32")
        made.input_scale, made.static_scale = per_channel.data, step.data
    return made


def linear(module: Any, shape: tuple[int, int] | None = None) -> header.Linear:
    """The matrix of a linear or an embedding, which must have `shape` if that is given."""
    shape, bias = shape or (module.out_features, module.in_features), getattr(module, "bias", None)
    if getattr(module, "format", None) is None:
        return dense_matrix(module.weight, bias, shape)
    format = module.format
    scales = (module.input_scale, module.static_scale) if format.name == "w8a8" else None
    return packed_matrix(format, module.packed(), shape, bias, scales)


def projection(module: Any) -> header.Linear:
    """A linear with its adapters. The core checks that their shapes fit."""
    made = linear(base_of(module))
    adapters = [(linear(a), linear(b), scale) for a, b, scale in adapters_of(module)]
    if adapters:
        table = (header.Adapter * len(adapters))(*(header.Adapter(a=a, b=b, scale=scale) for a, b, scale in adapters))
        made.adapters, made.adapter_count = addressof(table), len(table)
        made.owners += [table, adapters]
    return made


def first_expert(
    stack: Tensor, biases: Tensor | None, count: int, shape: tuple[int, int], transposed: bool
) -> header.Linear:
    """The first of a stack of `count` matrices of that shape, behind which the core finds the others."""
    rows, cols = shape
    if hasattr(stack, "matrix"):
        matrix = stack.matrix
        made = packed_matrix(matrix.format, matrix.packed(), (count * -(-rows // PANEL) * PANEL, cols))
    else:
        made = header.Linear(format=header.DENSE, cols=cols, transposed=bool(transposed), owners=[])
        made.weight = array(stack, made.owners, (count, cols, rows) if transposed else (count, rows, cols))
    made.rows, made.bias = rows, array(biases, made.owners, (count, rows))
    return made


def codebook(format: Format | None) -> int | None:
    """The address of the values of a format's integer codes, if it has such codes."""
    return format.codebook.data_ptr() if isinstance(format, BlockFormat) else None
