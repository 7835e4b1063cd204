"""Matrices as the structures of csrc/api.h.

Another thread may replace a module's tensors at any time. So each tensor is read once, into an alias. Its shape, dtype
and address all come from that alias, and the `owners` of the outermost structure keep the alias's storage alive.
"""

import hashlib
import weakref
from ctypes import addressof
from typing import Any

from torch import Tensor

from ...errors import Unsupported
from ...formats import BLOCK, PANEL, BlockFormat, Format, RotatedFormat
from ...formats.base import ceil_div
from ...formats.matrix import SCALE_DTYPES, scale_shapes
from ...formats.rotated import RANK, feedback_table
from ...spec.projections import adapters_of, base_of
from . import header
from .abi import address, alias, array

_MOST_W8A8_COLUMNS = 2**31 // 128**2  # A row's sum stays in int32.
# Equal scales get one address, from which the core sees at a glance that two linears can share their rounded input.
_shared_scales: weakref.WeakValueDictionary[tuple[str, bytes], Tensor] = weakref.WeakValueDictionary()


def dense_matrix(weight: Tensor, bias: Tensor | None, shape: tuple[int, int]) -> header.Linear:
    made = header.Linear(format=header.DENSE, rows=shape[0], cols=shape[1], owners=[])
    made.weight, made.bias = array(weight, made.owners, shape), array(bias, made.owners, shape[:1])
    return made


def packed_matrix(
    format: Format,
    packed: Tensor,
    shape: tuple[int, int],
    bias: Tensor | None = None,
    scales: dict[str, Tensor] | None = None,
    groups: int | None = None,
) -> header.Linear:
    packed = alias(packed)
    if packed.shape != format.shape(*shape) or packed.element_size() != 1 or not packed.is_contiguous():
        raise Unsupported(f"a {packed.dtype} tensor of shape {tuple(packed.shape)} is no {format} matrix of {shape}")
    made = header.Linear(format=header.FORMAT_NUMBERS[format.name], rows=shape[0], cols=shape[1], owners=[packed])
    made.weight.data, made.bias = address(packed), array(bias, made.owners, shape[:1])
    if not scales:
        return made
    shapes = scale_shapes(format, shape[1], groups, ordered=True)
    if scales.keys() != shapes.keys() or (format.name == "w8a8" and shape[1] > _MOST_W8A8_COLUMNS):
        raise Unsupported(f"a {format} matrix is too wide, or has the wrong scales")
    for name, scale in scales.items():
        scale = alias(scale)
        if (scale.shape, scale.dtype) != (shapes[name], SCALE_DTYPES[name]) or not scale.is_contiguous():
            raise Unsupported(f"the {name} of a {format} matrix is not contiguous {SCALE_DTYPES[name]} {shapes[name]}")
        address(scale)
        if format.name != "w8a8" and scale.ndim == 1:
            scale = _shared_scales.setdefault((name, hashlib.sha256(scale.numpy().data).digest()), scale.clone())
        made.owners.append(scale)
        setattr(made, name, address(scale))
    return made


def linear(module: Any, shape: tuple[int, int] | None = None) -> header.Linear:
    """The matrix of a linear or an embedding, which must have `shape` if that is given."""
    shape, bias = shape or (module.out_features, module.in_features), getattr(module, "bias", None)
    if getattr(module, "format", None) is None:
        return dense_matrix(module.weight, bias, shape)
    return packed_matrix(module.format, module.packed(), shape, bias, module.scales)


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
    stack: Tensor, biases: Tensor | None, count: int, shape: tuple[int, int], transposed: bool, shares_input: bool
) -> header.Linear:
    """The first of a stack of `count` matrices of that shape, behind which the core finds the others."""
    rows, cols = shape
    if hasattr(stack, "matrix"):
        matrix = stack.matrix
        whole, groups = (count * -(-rows // PANEL) * PANEL, cols), None if shares_input else count
        made = packed_matrix(matrix.format, matrix.packed(), whole, None, matrix.scales, groups)
    else:
        made = header.Linear(format=header.DENSE, cols=cols, transposed=bool(transposed), owners=[])
        made.weight = array(stack, made.owners, (count, cols, rows) if transposed else (count, rows, cols))
    made.rows, made.bias = rows, array(biases, made.owners, (count, rows))
    return made


def importance_table(format: Format, importance: Tensor | None, cols: int) -> tuple[Tensor | None, tuple[int, ...]]:
    """Returns the importance as the core takes it, and the shape that it must have."""
    if isinstance(format, RotatedFormat):
        return feedback_table(importance, cols), (ceil_div(cols, BLOCK), 1 + BLOCK + 2 * RANK, BLOCK)
    return None if importance is None else alias(importance).float().cpu().contiguous(), (cols,)


def codebook(format: Format | None) -> int | None:
    """The address of the values of a format's integer codes, if it has such codes."""
    return format.codebook.data_ptr() if isinstance(format, BlockFormat) else None
