"""Runs linears and embeddings by dequantizing their weights."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats import Format
from ...formats.search import inverse


def round_tokens(x: Tensor, input_scale: Tensor, static_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Rounds activations for w8a8. Returns whole numbers within int8's range, as floats, and each token's step."""
    x = x.float() * input_scale
    step = torch.where(static_scale == 0, x.abs().amax(-1, keepdim=True) / 127, static_scale)
    return (x * inverse(step)).round().clamp(-127, 127), step


def _weight_parts(linear: Any) -> Iterator[Tensor]:
    if not hasattr(linear, "format"):
        yield linear.weight
    else:
        yield from linear.format.dequantize_in_parts(linear.packed(), linear.in_features)


def add_biases(linears: Sequence[Any], y: Tensor) -> Tensor:
    """Adds each linear's bias to its own columns of their merged output."""
    for linear, columns in zip(linears, y.split([each.out_features for each in linears], -1), strict=True):
        if linear.bias is not None:
            columns += linear.bias
    return y


def project(linears: Sequence[Any], x: Tensor) -> Tensor:
    """Returns the linears' outputs side by side. Their weights are merged into matmuls of a bounded size."""
    if len(linears) > 1 and any(hasattr(linear, "format") and linear.scales for linear in linears):
        # Each of these takes the input in a way of its own.
        return torch.cat([project((linear,), x) for linear in linears], -1)
    dtype = x.dtype
    if x.is_cpu and dtype != torch.float64:
        x = x.float()
    if getattr(linears[0], "format_name", None) == "w8a8":
        codes, step = round_tokens(x, linears[0].input_scale, linears[0].static_scale)
        x = (codes * step).to(x.dtype)
    elif hasattr(linears[0], "format"):
        x = linears[0].matrix.arranged(x).to(x.dtype)
    outputs, merged = [], list[Tensor]()
    for part in (part for linear in linears for part in _weight_parts(linear)):
        merged.append(part.to(x.dtype))
        if sum(map(len, merged)) >= Format.rows_at_once(x.shape[-1]):
            outputs.append(F.linear(x, joined(merged, 0)))
            merged = []
    if merged:
        outputs.append(F.linear(x, joined(merged, 0)))
    return add_biases(linears, joined(outputs, -1)).to(dtype)


def joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def checked_ids(module: Any, ids: Tensor) -> Tensor:
    """Returns the ids flattened. On a GPU a bad id trips the same assert as in a stock embedding, with no host sync."""
    ids = ids.reshape(-1)
    return ids if ids.is_cpu else torch.arange(module.num_embeddings, device=ids.device).index_select(0, ids)


def embedding(module: Any, ids: Tensor) -> Tensor:
    format, width = module.format, module.embedding_dim
    rows = format.decode(format.panels(module.packed(), width), checked_ids(module, ids))
    return rows[:, :width].to(module.dtype).reshape(*ids.shape, width)
