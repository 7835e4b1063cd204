"""Single native operations: a matmul, an embedding lookup, the packing of a matrix."""

from typing import Any

import torch
from torch import Tensor

from ...errors import Unsupported
from ...formats import BlockFormat, Format
from ...formats.base import TooLarge
from ..torch import linear as reference
from . import abi, library
from .memory import empty_weight


def _core() -> library.Core:
    core = library.core()
    assert core is not None
    return core


def _multiply(matrix: bytes, rows: int, x: Tensor) -> Tensor:
    x = x.resolve_neg().contiguous()
    y = x.new_empty(*x.shape[:-1], rows)
    if y.numel():
        abi.check(
            _core().linear(
                torch.get_num_threads(), matrix, abi.address(x), y.data_ptr(), abi.DTYPES[x.dtype], y.numel() // rows
            )
        )
    return y


def linear(module: Any, x: Tensor) -> Tensor:
    held = (module.weight, module.bias)  # noqa: F841 (another thread may replace them while the GIL is released)
    try:
        return _multiply(abi.linear(module), module.out_features, x)
    except Unsupported:  # An odd bias, say: torch either copes or names the problem.
        return reference.project((module,), x)


def dense_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    try:
        return _multiply(abi.dense_matrix(weight, bias, (len(weight), x.shape[-1])), len(weight), x)
    except Unsupported:
        return torch.nn.functional.linear(x, weight, bias)


def embedding(module: Any, ids: Tensor) -> Tensor:
    """`ids` are inside the vocabulary."""
    format, packed, ids = module.format, module.packed(), ids.long().contiguous()
    rows = ids.new_empty(*ids.shape, module.embedding_dim, dtype=module.dtype)
    if rows.numel():
        table = abi.packed_matrix(format, packed, module.embedding_dim)
        codebook = format.codebook.data_ptr() if isinstance(format, BlockFormat) else None
        _core().gather(
            torch.get_num_threads(),
            table,
            codebook,
            abi.address(ids),
            ids.numel(),
            rows.data_ptr(),
            abi.DTYPES[rows.dtype],
        )
    return rows


def quantize(format: Format, weights: Tensor, importance: Tensor | None) -> Tensor:
    weights, cols = weights.resolve_neg().contiguous(), weights.shape[1]
    if weights.data_ptr() % weights.element_size():
        weights = weights.clone()
    importance = None if importance is None else importance.float().cpu().contiguous()
    packed = empty_weight(format.shape(*weights.shape))
    packed.view(-1)[format.panels(packed, cols).numel() :] = 0
    target = abi.packed_matrix(format, packed, cols)
    status = _core().quantize(torch.get_num_threads(), target, *abi.array(weights), abi.array(importance, (cols,))[0])
    if status == abi.TOO_LARGE:
        raise TooLarge(format.name)
    abi.check(status)
    return packed
