"""Single native operations: a matmul, an embedding lookup, the packing of a matrix."""

from typing import Any

import torch
from torch import Tensor

from ...errors import Unsupported
from ...formats import Format
from ...formats.base import TooLarge
from ..torch import linear as reference
from . import abi, header, library, structs
from .functions import Core
from .memory import empty_weight


def _core() -> Core:
    core = library.core()
    assert core is not None
    return core


def _struct(module: Any, shape: tuple[int, int]) -> header.Linear:
    """An operand's matrix never changes, so without a bias it is described once."""
    matrix = vars(module).get("packed_matrix")
    if matrix is None or module.bias is not None:
        return structs.linear(module, shape)
    if matrix.native is None:
        matrix.native = structs.linear(module, shape)
    return matrix.native


def linear(module: Any, x: Tensor) -> Tensor:
    x, shape = x.resolve_neg().contiguous(), (module.out_features, module.in_features)
    try:
        if x.shape[-1] == shape[1]:
            return _core().multiply(_struct(module, shape), shape[0], x)
    except Unsupported:  # torch either copes with an odd operand or names the problem.
        pass
    return reference.project((module,), x)


def dense_linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    x, rows = x.resolve_neg().contiguous(), len(weight)
    try:
        return _core().multiply(structs.dense_matrix(weight, bias, (rows, x.shape[-1])), rows, x)
    except Unsupported:
        return torch.nn.functional.linear(x, weight, bias)


def embedding(module: Any, ids: Tensor) -> Tensor:
    shape, ids = (module.num_embeddings, module.embedding_dim), ids.long().contiguous()
    rows = ids.new_empty(*ids.shape, shape[1], dtype=module.dtype)
    if not rows.numel():
        return rows
    try:
        table, output = _struct(module, shape), abi.array(rows, [])
    except Unsupported:
        return reference.embedding(module, ids)
    threads, codebook = torch.get_num_threads(), structs.codebook(module.format)
    abi.check(_core().gather(threads, table, codebook, abi.address(ids), ids.numel(), output.data, output.dtype))
    return rows


def quantize(format: Format, weights: Tensor, importance: Tensor | None) -> Tensor:
    weights = abi.alias(weights).resolve_neg().contiguous()
    if weights.data_ptr() % weights.element_size():
        weights = weights.clone()
    rows, cols = weights.shape
    importance, shape = structs.importance_table(format, importance, cols)
    packed = empty_weight(format.shape(rows, cols))
    packed.view(-1)[format.panels(packed, cols).numel() :] = 0
    target = structs.packed_matrix(format, packed, (rows, cols))
    source, costs = abi.array(weights, target.owners), abi.array(importance, target.owners, shape)
    status = _core().quantize(torch.get_num_threads(), target, source.data, source.dtype, costs.data)
    if status == header.TOO_LARGE:
        raise TooLarge(format.name)
    abi.check(status)
    return packed
