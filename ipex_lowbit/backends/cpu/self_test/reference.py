"""A layer in float64, written apart from the torch back end and as plainly as it can be."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....spec import MLP, Attention, ClampedSwiGLU, Experts, GatedDeltaNet, Layer, Norm, Recurrent, Sublayer
from .parts import Inputs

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


def _rotate(spec: Attention, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = cos.shape[-1] if spec.angles == "pair" else cos.shape[-1] // 2
    low, high = slice(pairs), slice(pairs, 2 * pairs)
    if spec.rope == "neighbours":
        low, high = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    turned = heads.clone()
    for own, other, sign in ((low, high, -1), (high, low, 1)):
        angles = own if spec.angles == "channel" else slice(pairs)
        turned[..., own] = (
            heads[..., own] * cos[:, None, :, angles] + sign * heads[..., other] * sin[:, None, :, angles]
        )
    return turned


def _attention(spec: Attention, x: Tensor, inputs: Inputs, stored: Stored, lent: list[Tensor]) -> Tensor:
    """`lent` holds the keys and values of the last attention that had its own."""
    heads, kv_heads, dim = spec.heads, spec.kv_heads, spec.head_dim
    q, source = project(spec.qkv[0], x), x if inputs.source is None else inputs.source.double()
    kv = [project(each, source) for each in spec.qkv[1:]]
    if not kv and not spec.borrowed_heads:
        q, *kv = q.split([heads * dim, kv_heads * dim, kv_heads * dim], -1)
    q, *gates = (each.flatten(2) for each in q.unflatten(-1, (heads, -1, dim)).unbind(3))

    def split_heads(states: Tensor, norm: Norm | None, turns: bool = True) -> Tensor:
        if spec.qk_norm_scope == "width":
            states, norm = normalize(norm, states), None
        states = normalize(norm, states.unflatten(-1, (-1, dim))).transpose(1, 2)
        return _rotate(spec, states, *inputs.rotary) if turns and inputs.rotary is not None else states

    if kv:
        lent[:] = stored(split_heads(kv[0], spec.k_norm), split_heads(kv[-1], spec.v_norm, turns=False))
    k, v = (each[:, :, None] for each in lent)
    scores = (split_heads(q, spec.q_norm).unflatten(1, (kv_heads, -1)) @ k.mT).flatten(1, 2) * spec.scale
    if spec.softcap:
        scores = (scores / spec.softcap).tanh() * spec.softcap
    mask, reach = inputs.mask, (spec.window or scores.shape[3]) - 1
    if mask is None and (spec.causal or spec.window):
        mask = torch.ones(scores.shape[2:], dtype=torch.bool).tril(0 if spec.causal else reach).triu(-reach)
        mask = mask if inputs.visible is None else mask & inputs.visible[:, None, None]
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, -torch.inf)
    weights = scores.softmax(-1)
    if spec.sinks is not None:
        weights = weights * (scores.logsumexp(-1, keepdim=True) - spec.sinks[:, None, None]).sigmoid()
    attended = (weights.unflatten(1, (kv_heads, -1)) @ v).flatten(1, 2).transpose(1, 2).flatten(2)
    return project(spec.out, attended * gates[0].sigmoid() if gates else attended)


def _convolve(op: Recurrent, x: Tensor) -> Tensor:
    return (F.pad(x, (0, 0, op.taps - 1, 0)).unfold(1, op.taps, 1) * op.conv.weight[:, 0]).sum(-1) + op.conv.bias


def _delta_net(op: GatedDeltaNet, qkvz: Tensor, ba: Tensor) -> Tensor:
    heads, groups, keys = op.value_heads, op.key_heads if op.grouped else 1, op.key_heads * op.key_dim
    sizes = [keys, keys, *[heads * op.value_dim] * 2]
    *qkv, z = (each.flatten(2) for each in qkvz.unflatten(2, (groups, -1)).split([n // groups for n in sizes], 3))
    b, a = (each.flatten(2)[..., None] for each in ba.unflatten(2, (groups, -1)).chunk(2, 3))
    *qk, v = F.silu(_convolve(op, torch.cat(qkv, 2))).split(sizes[:3], 2)
    qk = [each.unflatten(2, (op.key_heads, -1, 1)).repeat_interleave(heads // op.key_heads, 2) for each in qk]
    q, k = (each * (each.square().sum(3, keepdim=True) + 1e-6).rsqrt() for each in qk)
    decay = (-op.a_log.double().exp()[:, None] * F.softplus(a + op.dt_bias[:, None])).exp()
    v, matrix, outputs = v.unflatten(2, (heads, -1)), v.new_zeros(len(v), *op.matrix_shape), []
    for t in range(v.shape[1]):
        matrix = matrix * decay[:, t, ..., None]
        matrix = matrix + k[:, t] * (b[:, t].sigmoid() * (v[:, t] - (k[:, t] * matrix).sum(2)))[:, :, None]
        outputs.append((q[:, t] * matrix).sum(2) * op.key_dim**-0.5)
    return normalize(op.norm, torch.stack(outputs, 1)).flatten(2) * F.silu(z)


def _recurrent(op: Recurrent, x: Tensor, visible: Tensor | None) -> Tensor:
    projected = [project(each, x if visible is None else x * visible[..., None]) for each in op.inputs]
    if isinstance(op, GatedDeltaNet):
        return project(op.out, _delta_net(op, *projected))
    b, c, x = projected[0].chunk(3, -1)
    return project(op.out, c * _convolve(op, b * x))


def _mlp(mlp: MLP, x: Tensor, layer_inputs: Tensor | None) -> Tensor:
    up = project(mlp.up, x)
    if mlp.packed_gate:
        inner = mlp.activation(up.chunk(2, -1)[0]) * up.chunk(2, -1)[1]
    else:
        inner = mlp.activation(up) if mlp.gate is None else mlp.activation(project(mlp.gate, x)) * up
    output = project(mlp.down, inner * layer_inputs if mlp.takes_layer_input and layer_inputs is not None else inner)
    return output if mlp.output_gate is None else output * project(mlp.output_gate, x).sigmoid()


def _experts(op: Experts, x: Tensor, unnormed: Tensor) -> Tensor:
    """Runs every expert on every token, and gives those that were not chosen no weight."""

    def multiply(stack: Tensor, biases: Tensor | None, x: Tensor) -> Tensor:
        return ((stack.mT if op.transposed else stack).double() @ x[..., None])[..., 0] + (
            0 if biases is None else biases
        )

    router = op.router
    logits = project(router.linear, normalize(router.norm, unnormed) if router.norm else x) * router.logit_scale
    scores = logits.softmax(-1) if router.scoring == "softmax" else logits.sigmoid()
    ranked = scores if router.choice_bias is None else scores + router.choice_bias
    weights = scores * (ranked >= ranked.topk(router.top_k).values[..., -1:])
    weights = weights / weights.sum(-1, keepdim=True) if router.renormalizes else weights
    weights = weights * router.weight_scale * (1 if router.expert_scales is None else router.expert_scales)
    inner = multiply(op.up, op.up_bias, x[:, :, None])
    gate, up = inner.chunk(2, -1) if op.gate == "packed" else (inner[..., ::2], inner[..., 1::2])
    if isinstance(op.activation, ClampedSwiGLU):
        gate, up = gate.clamp_max(op.activation.limit), up.clamp(-op.activation.limit, op.activation.limit)
        inner = gate * (gate * op.activation.sharpness).sigmoid() * (up + 1)
    else:
        inner = op.activation(gate) * up
    return (multiply(op.down, op.down_bias, inner) * weights[..., None]).sum(2)


def _run_op(sublayer: Sublayer[Any], x: Tensor, inputs: Inputs, stored: Stored, lent: list[Tensor]) -> Tensor:
    normed, op = normalize(sublayer.pre_norm, x), sublayer.op
    if isinstance(op, Attention):
        return _attention(op, normed, inputs, stored, lent)
    if isinstance(op, Recurrent):
        return _recurrent(op, normed, inputs.visible)
    return _experts(op, normed, x) if isinstance(op, Experts) else _mlp(op, normed, inputs.layer_inputs)


def forward(layer: Layer, inputs: Inputs, stored: Stored) -> Tensor:
    """Runs all of the tokens at once. The layer's linears have their float64 weights in `values`."""
    x = op_input = inputs.x.double()
    lent, joining = list[Tensor](), list[Tensor]()
    for sublayer in layer.sublayers:
        op_input = op_input if sublayer.shares_input else x
        update = _run_op(sublayer, op_input, inputs, stored, lent)
        if sublayer.summed_over is not None:
            sublayer.summed_over.sum(update)
        update = normalize(sublayer.post_norm, update)
        if sublayer.joins_next:
            joining.append(update)
            continue
        update = normalize(sublayer.joint_norm, update + joining.pop() if joining else update) * sublayer.multiplier
        scale = sublayer.scale if sublayer.gate is None else sublayer.gate.double().tanh()
        update = update if scale is None else update * scale
        if isinstance(sublayer.op, MLP) and inputs.mlp_row_scale is not None:
            update = update * inputs.mlp_row_scale[..., None]
        x = normalize(sublayer.sum_norm, x + update) * (1 if sublayer.sum_scale is None else sublayer.sum_scale)
    return x
