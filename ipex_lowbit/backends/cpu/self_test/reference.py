"""A layer in float64, written apart from the torch back end and as plainly as it can be."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....spec import MLP, Attention, Layer, Norm
from .cases import Inputs

# Given the exact [batch, heads, tokens, head_dim] keys and values, it returns them as the cache holds them.
Stored = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def project(linear: Any, x: Tensor) -> Tensor:
    return x @ linear.values.T + linear.bias


def normalize(norm: Norm | None, x: Tensor) -> Tensor:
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


def _attention(spec: Attention, x: Tensor, inputs: Inputs, stored: Stored) -> Tensor:
    heads, kv_heads, dim = spec.heads, spec.kv_heads, spec.head_dim
    if len(spec.qkv) == 1:
        q, k, v = project(spec.qkv[0], x).split([heads * dim, kv_heads * dim, kv_heads * dim], -1)
    else:
        source = x if inputs.source is None else inputs.source.double()
        q, k, v = map(project, spec.qkv, (x, source, source))

    def split_heads(states: Tensor, norm: Norm | None) -> Tensor:
        if spec.qk_norm_scope == "width":
            states, norm = normalize(norm, states), None
        return normalize(norm, states.unflatten(-1, (-1, dim))).transpose(1, 2)

    q, k, v = split_heads(q, spec.q_norm), split_heads(k, spec.k_norm), split_heads(v, None)
    if inputs.rotary is not None:
        q, k = _rotate(q, *inputs.rotary), _rotate(k, *inputs.rotary)
    k, v = (each[:, :, None] for each in stored(k, v))
    scores = (q.unflatten(1, (kv_heads, -1)) @ k.mT).flatten(1, 2) * spec.scale
    if spec.softcap:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    mask = inputs.mask
    if mask is None and spec.causal:
        mask = torch.ones(scores.shape[2:], dtype=torch.bool).tril().triu(1 - (spec.window or scores.shape[3]))
        mask = mask if inputs.visible is None else mask & inputs.visible[:, None, None]
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
    attended = (scores.softmax(-1).unflatten(1, (kv_heads, -1)) @ v).flatten(1, 2)
    return project(spec.out, attended.transpose(1, 2).flatten(2))


def _mlp(mlp: MLP, x: Tensor) -> Tensor:
    up = project(mlp.up, x)
    if mlp.packed_gate:
        gate, up = up.chunk(2, -1)
    elif mlp.gate is not None:
        gate = project(mlp.gate, x)
    else:
        return project(mlp.down, mlp.activation(up))
    return project(mlp.down, mlp.activation(gate) * up)


def forward(layer: Layer, inputs: Inputs, stored: Stored) -> Tensor:
    """Runs all of the tokens at once. The layer's linears have their float64 weights in `values`."""
    x = op_input = inputs.x.double()
    for sublayer in layer.sublayers:
        op_input = op_input if sublayer.shares_input else x
        normed, op = normalize(sublayer.pre_norm, op_input), sublayer.op
        update = normalize(
            sublayer.post_norm, _mlp(op, normed) if isinstance(op, MLP) else _attention(op, normed, inputs, stored)
        )
        scale = sublayer.scale if sublayer.gate is None else sublayer.gate.double().tanh()
        update = update if scale is None else update * scale
        if isinstance(op, MLP) and inputs.mlp_row_scale is not None:
            update = update * inputs.mlp_row_scale[..., None]
        x = normalize(sublayer.sum_norm, x + update)
    return x
