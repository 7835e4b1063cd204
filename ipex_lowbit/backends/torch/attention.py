"""Attention on SDPA, with the masks, the softcap and the sinks that SDPA does not make itself."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...spec import Attention
from ..verification import sample, verified

_QUERIES_AT_ONCE = 256  # Bounds the masks and scores that are made here.


def attend(
    op: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, visible: Tensor | None = None
) -> Tensor:
    """Takes [batch, heads, tokens, head_dim]. The last query lines up with the last key.

    `visible` has a bool for each key. A `mask` replaces both it and the op's own rules.
    """
    tokens, keys = q.shape[2], k.shape[2]
    causal = op.causal and mask is None
    window = op.window if mask is None and not op.is_cross and op.window and keys > op.window else None
    if mask is not None and mask.is_floating_point() and mask.dtype != q.dtype:
        mask = mask.to(q.dtype)
    suits_sdpa = not op.softcap and op.sinks is None and _sdpa_serves(q, k, mask)
    if suits_sdpa and not window and visible is None and (not causal or tokens in (1, keys)):
        return _sdpa(op, q, k, v, mask, causal and tokens > 1)
    parts = []
    for first in range(0, tokens, _QUERIES_AT_ONCE):
        rows, seen = range(first, min(first + _QUERIES_AT_ONCE, tokens)), range(keys)
        if mask is not None:
            part_mask: Tensor | None = mask if mask.shape[2] == 1 else mask[:, :, rows.start : rows.stop]
        else:
            own_keys = range(keys - tokens + rows.start, keys - tokens + rows.stop)
            end = own_keys.stop if causal else min(keys, own_keys.stop + (window or keys) - 1)
            seen = range(max(0, own_keys.start - window + 1) if window else 0, end)
            part_mask = mask_between(op, own_keys, seen, visible, q.device)
        near_k, near_v = (each[:, :, seen.start : seen.stop] for each in (k, v))
        parts.append(
            (_sdpa if suits_sdpa else _by_matmuls)(op, q[:, :, rows.start : rows.stop], near_k, near_v, part_mask)
        )
    return torch.cat(parts, 2)


def mask_between(
    op: Attention, queries: range, keys: range, visible: Tensor | None, device: torch.device
) -> Tensor | None:
    """Which of `keys` each query sees, or None if each sees all. A query has the number of its own key."""
    mask = None if visible is None else visible[None, keys.start : keys.stop]
    window = None if op.is_cross else op.window
    if (op.causal and len(queries) > 1) or len(keys) > (window or len(keys)):
        query_numbers, key_numbers = (torch.arange(each.start, each.stop, device=device) for each in (queries, keys))
        behind = query_numbers[:, None] - key_numbers
        near = behind.abs() < (window or keys.stop)
        near = near & (behind >= 0) if op.causal else near
        mask = near if mask is None else near & mask
    return mask


def _sdpa(op: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool = False) -> Tensor:
    if mask is not None and mask.ndim == 4 and mask.shape[:2] == (1, 1):
        mask = mask[0, 0]  # With heads of 64, a mask of rank 4 has lost an Intel GPU.
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=op.scale, enable_gqa=grouped)


def _sdpa_serves(q: Tensor, k: Tensor, mask: Tensor | None) -> bool:
    """On a GPU, SDPA is one of several kernels, which the dtype and the heads choose."""
    if q.device.type not in ("xpu", "cuda"):
        return True
    # A mask for each head has rank 4, and beside grouped queries it raises.
    if q.device.type == "xpu" and mask is not None and mask.shape[:-2].numel() > 1:
        return False
    group, dim, dtype = q.shape[1] // k.shape[1], q.shape[3], q.dtype
    path = f"SDPA ({str(dtype).removeprefix('torch.')}, heads of {dim} in groups of {group})"
    return verified(path, q.device, lambda: _compare_sdpa(group, dim, dtype, q.device))


def _compare_sdpa(group: int, dim: int, dtype: torch.dtype, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """The queries and the keys both pass the kernel's first tile, and the mask hides every key from one query."""
    op, keys = Attention((), nn.Identity(), dim, dim**-0.5, causal=False), 150
    q, k, v = (
        each.transpose(1, 2) for each in sample(1, keys, 2 * group + 4, dim).to(dtype).split([2 * group, 2, 2], 2)
    )
    seen = (sample(21, keys) > -1) & (torch.arange(21, device="cpu")[:, None] > 0)
    pairs = []
    for tokens, mask, causal in (
        (keys, None, True),
        (1, None, False),
        (21, seen, False),
        (21, sample(21, keys).to(dtype), False),
    ):
        given = q[:, :, :tokens], k, v, mask
        on_device: list[Any] = [None if each is None else each.to(device) for each in given]
        exact: list[Any] = [each.float() if each is not None and each.is_floating_point() else each for each in given]
        pairs.append((_sdpa(op, *on_device, causal=causal), _sdpa(op, *exact, causal=causal)))  # type: ignore[misc]
    return pairs


def _by_matmuls(op: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    scores = (q.unflatten(1, (k.shape[1], -1)) @ k[:, :, None].mT).flatten(1, 2).float()
    scores = (scores * (op.scale / op.softcap)).tanh() * op.softcap if op.softcap else scores * op.scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if op.sinks is not None:
        scores = torch.cat([scores, op.sinks.float()[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    weights = scores.clamp_min(torch.finfo(scores.dtype).min).softmax(-1)[..., : k.shape[2]].to(v.dtype)
    return (weights.unflatten(1, (k.shape[1], -1)) @ v[:, :, None]).flatten(1, 2)
