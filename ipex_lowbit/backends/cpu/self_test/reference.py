"""A block in float64, written apart from the torch back end and as plainly as it can be."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....spec import MLP, Block, Branch, Norm
from ...call import LayerCall

# Given the exact [batch, heads, tokens, head_dim] keys and values, it returns them as the cache holds them.
Stored = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _project(linear: Any, x: Tensor) -> Tensor:
    return x @ linear.values.T + linear.bias


def _normalize(norm: Norm | None, x: Tensor) -> Tensor:
    if norm is None:
        return x
    assert norm.weight is not None
    if norm.kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt() * (norm.weight.double() + norm.offset)
    return x if norm.bias is None else x + norm.bias


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1] // 2
    first, second, rest = heads.split([half, half, heads.shape[-1] - 2 * half], -1)
    turned = torch.cat([first, second], -1) * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
    return torch.cat([turned, rest], -1)


def _attention(block: Block, x: Tensor, call: LayerCall, stored: Stored) -> Tensor:
    spec = block.attention.op
    heads, kv_heads, dim = spec.heads, spec.kv_heads, spec.head_dim
    if len(spec.qkv) == 1:
        q, k, v = _project(spec.qkv[0], x).split([heads * dim, kv_heads * dim, kv_heads * dim], -1)
    else:
        source = x if call.source is None else call.source.double()
        q, k, v = map(_project, spec.qkv, (x, source, source))

    def split_heads(states: Tensor, norm: Norm | None) -> Tensor:
        if spec.qk_norm_scope == "width":
            states, norm = _normalize(norm, states), None
        return _normalize(norm, states.unflatten(-1, (-1, dim))).transpose(1, 2)

    q, k, v = split_heads(q, spec.q_norm), split_heads(k, spec.k_norm), split_heads(v, None)
    if call.rotary is not None:
        q, k = _rotate(q, *call.rotary), _rotate(k, *call.rotary)
    k, v = (each[:, :, None] for each in stored(k, v))
    scores = (q.unflatten(1, (kv_heads, -1)) @ k.mT).flatten(1, 2) * spec.scale
    if spec.softcap:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    mask = call.mask
    if mask is None and call.causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool).tril().triu(1 - (spec.window or scores.shape[3]))
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
    attended = (scores.softmax(-1).unflatten(1, (kv_heads, -1)) @ v).flatten(1, 2)
    return _project(spec.out, attended.transpose(1, 2).flatten(2))


def _mlp(mlp: MLP, x: Tensor) -> Tensor:
    up = _project(mlp.up, x)
    if mlp.packed_gate:
        gate, up = up.chunk(2, -1)
    elif mlp.gate is not None:
        gate = _project(mlp.gate, x)
    else:
        return _project(mlp.down, mlp.activation(up))
    return _project(mlp.down, mlp.activation(gate) * up)


def _scaled(branch: Branch, update: Tensor) -> Tensor:
    update = _normalize(branch.post_norm, update)
    scale = branch.scale if branch.gate is None else branch.gate.double().tanh()
    return update if scale is None else update * scale


def forward(block: Block, call: LayerCall, stored: Stored) -> Tensor:
    """All of a sequence's tokens at once. The block's linears have their float64 weights in `values`."""
    x = call.x.double()
    normed = _normalize(block.attention.pre_norm, x)
    x = x + _scaled(block.attention, _attention(block, normed, call, stored))
    update = _scaled(block.mlp, _mlp(block.mlp.op, normed if block.parallel else _normalize(block.mlp.pre_norm, x)))
    return x + (update if call.mlp_row_scale is None else update * call.mlp_row_scale[:, 0])
