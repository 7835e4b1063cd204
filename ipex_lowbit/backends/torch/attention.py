"""Attention on SDPA, with the masks and the softcap that SDPA does not make itself."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec import Attention

_QUERIES_AT_ONCE = 256  # Bounds the masks and scores that are made here.


def attend(spec: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """On [batch, heads, tokens, head_dim]. The last query lines up with the last key."""
    tokens, keys = q.shape[2], k.shape[2]
    causal = causal and mask is None
    windowed = causal and spec.window is not None and keys > spec.window
    if mask is not None and mask.is_floating_point() and mask.dtype != q.dtype:
        mask = mask.to(q.dtype)
    if not spec.softcap and not windowed and (not causal or tokens in (1, keys)):
        return _sdpa(spec, q, k, v, mask, causal and tokens > 1)
    parts = []
    for first in range(0, tokens, _QUERIES_AT_ONCE):
        rows = slice(first, first + _QUERIES_AT_ONCE)
        visible = mask if mask is None or mask.shape[2] == 1 else mask[:, :, rows]
        if causal and (tokens > 1 or windowed):
            positions = torch.arange(keys, device=q.device)
            behind = positions[keys - tokens :][rows, None] - positions
            visible = (behind >= 0) & (behind < (spec.window or keys))
        parts.append((_softcapped if spec.softcap else _sdpa)(spec, q[:, :, rows], k, v, visible))
    return torch.cat(parts, 2)


def _sdpa(spec: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool = False) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=spec.scale, enable_gqa=grouped)


def _softcapped(spec: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    assert spec.softcap
    scores = (q.unflatten(1, (k.shape[1], -1)) @ k[:, :, None].mT).flatten(1, 2).float()
    scores = (scores * (spec.scale / spec.softcap)).tanh() * spec.softcap
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    weights = scores.clamp_min(torch.finfo(scores.dtype).min).softmax(-1).to(v.dtype)
    return (weights.unflatten(1, (k.shape[1], -1)) @ v[:, :, None]).flatten(1, 2)
