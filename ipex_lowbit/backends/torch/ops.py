"""Norms and RoPE in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec import Attention, Norm


def normalize(norm: Norm, x: Tensor) -> Tensor:
    dtype, weight, bias = x.dtype, norm.weight, norm.bias
    if norm.offset or any(each is not None and each.dtype != dtype for each in (weight, bias)):
        x, weight, bias = (
            x.float(),
            None if weight is None else weight.float() + norm.offset,
            None if bias is None else bias.float(),
        )
    if norm.kind == "layer":
        return F.layer_norm(x, x.shape[-1:], weight, bias, norm.eps).to(dtype)
    x = F.rms_norm(x, x.shape[-1:], weight, norm.eps)
    return (x if bias is None else x + bias).to(dtype)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies rotate-half RoPE to the leading channels of [batch, tokens, heads, head_dim]."""
    size = cos.shape[-1]
    rotary = heads[..., :size]
    first, second = rotary.chunk(2, -1)
    rotated = torch.addcmul(rotary * cos[:, :, None], torch.cat([-second, first], -1), sin[:, :, None]).to(heads.dtype)
    return rotated if size == heads.shape[-1] else torch.cat([rotated, heads[..., size:]], -1)


def per_channel(op: Attention, table: Tensor) -> Tensor:
    """Lays a cos or sin out with one entry for each channel that RoPE turns."""
    if op.angles == "channel":
        return table
    pairs = table if op.angles == "pair" else table[..., : table.shape[-1] // 2]
    return torch.cat([pairs, pairs], -1) if op.rope == "halves" else pairs.repeat_interleave(2, -1)


def rotate_neighbours(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The same as `rotate`, with each even channel and the next as a pair."""
    size = cos.shape[-1]
    rotary = heads[..., :size]
    turned = torch.stack([-rotary[..., 1::2], rotary[..., ::2]], -1).flatten(-2)
    return torch.cat([(rotary * cos[:, :, None] + turned * sin[:, :, None]).to(heads.dtype), heads[..., size:]], -1)
