"""Checks that the parts of a description fit together. Native code relies on it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..errors import Unsupported
from .feed_forward import MLP, ClampedSwiGLU, Experts
from .layer import Layer, Sublayer
from .mixers import Attention, GatedDeltaNet, Recurrent, ShortConv
from .norm import Norm
from .projections import adapters_of, features

MAX_HEAD_DIM, MAX_EXPERTS, MAX_TAPS = 512, 4096, 16


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise Unsupported(problem)


def _check_vector(tensor: Tensor | None, size: int, what: str) -> None:
    _require(tensor is None or tuple(tensor.shape) == (size,), f"{what} does not have {size} elements")


def _check_norm(norm: Norm | None, size: int) -> None:
    if norm is not None:
        _require(norm.kind in ("rms", "layer"), f"a norm is of the unknown kind {norm.kind!r}")
        _check_vector(norm.weight, size, "a norm's weight")
        _check_vector(norm.bias, size, "a norm's bias")


def _check_shapes(op: Attention | MLP | Recurrent, expected: dict[str, list[tuple[int, int]]]) -> None:
    for role, linears in op.roles.items():
        shapes = [features(linear) for linear in linears]
        _require(shapes == expected[role] and min(map(min, shapes)) > 0, f"the {role} projections {shapes} do not fit")


def _check_attention(op: Attention, width: int) -> None:
    dim = op.head_dim
    _require(0 < dim <= MAX_HEAD_DIM, f"the head size {dim} is not between 1 and {MAX_HEAD_DIM}")
    heads, kv_heads = op.heads, op.kv_heads
    _require(0 < kv_heads <= heads and heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} KV heads")
    _require(op.window is None or op.window > 0, "the window is not positive")
    _require(not (op.is_cross and op.causal), "cross attention cannot be causal")
    source_width = features(op.qkv[-1])[1] if op.is_cross else width
    q_rows = heads * dim * (1 + op.gated)
    shapes = [(q_rows, width)] + [(kv_heads * dim, source_width)] * (2 if op.is_cross else min(len(op.qkv) - 1, 2))
    if op.borrowed_heads:
        _require(op.shared_as is not None and not op.is_cross, "it borrows keys and values under no name")
        shapes = shapes[:1]
    elif len(shapes) == 1:
        shapes = [(q_rows + 2 * kv_heads * dim, width)]
    _check_shapes(op, {"qkv": shapes, "out": [(width, heads * dim)]})
    spans_heads = op.qk_norm_scope == "width"
    _require(not (spans_heads and op.gated), "a norm cannot span heads that have gates between them")
    _require(op.rope in (None, "halves", "neighbours"), f"its rope is the unknown {op.rope!r}")
    _require(op.angles in ("channel", "pair", "pair twice"), f"its angles are the unknown {op.angles!r}")
    _check_vector(op.sinks, heads, "the sinks")
    _check_norm(op.v_norm, dim)
    _check_norm(op.q_norm, heads * dim if spans_heads else dim)
    _check_norm(op.k_norm, kv_heads * dim if spans_heads else dim)
    _require(op.split_norms is None or can_split_norms(op), "its norms of Q and K cannot span several ranks")


def can_split_norms(op: Attention) -> bool:
    is_plain = op.qk_norm_scope == "width" and len(op.qkv) != 2 and not op.is_cross and not op.borrowed_heads
    return is_plain and all(norm is not None and norm.kind == "rms" for norm in (op.q_norm, op.k_norm))


def _check_mlp(op: MLP, width: int) -> None:
    inner = features(op.down)[1]
    up = [(2 * inner, width)] if op.packed_gate else [(inner, width)] * len(op.inputs)
    _check_shapes(op, {"up": up, "down": [(width, inner)]})
    _require(bool(op.activation_name), "the activation is unknown")
    _require(op.output_gate is None or features(op.output_gate) == (1, width), "the output gate does not fit")
    _require(not (op.takes_layer_input and (op.gate or op.packed_gate)), "an MLP has both a gate and a layer's input")


def _check_experts(op: Experts, width: int) -> None:
    router, count, inner = op.router, len(op.down), op.shape_of(op.down)[1]
    _require(0 < router.top_k <= count <= MAX_EXPERTS, f"it cannot choose {router.top_k} of {count} experts")
    _require(op.gate in (None, "packed", "interleaved"), f"its experts' gate is the unknown {op.gate!r}")
    _require(router.scoring in ("softmax", "sigmoid"), f"its router's scoring is the unknown {router.scoring!r}")
    for stack, bias, shape in (
        (op.up, op.up_bias, (inner * (2 if op.gate else 1), width)),
        (op.down, op.down_bias, (width, inner)),
    ):
        fits = len(stack) == count and op.shape_of(stack) == shape and inner > 0
        _require(fits and (bias is None or bias.shape == (count, shape[0])), "its experts' matrices do not fit")
    _require(features(router.linear) == (count, width), "its router does not fit")
    _check_norm(router.norm, width)
    _check_vector(router.choice_bias, count, "the router's bias")
    _check_vector(router.expert_scales, count, "the experts' scales")
    is_clamped = isinstance(op.activation, ClampedSwiGLU)
    _require(bool(op.activation_name) and not (is_clamped and not op.gate), "a clamped SwiGLU needs a gate")
    _require(not isinstance(op.activation, ClampedSwiGLU) or op.activation.limit > 0, "the clamp is not positive")


def _check_convolution(op: Recurrent, channels: int) -> None:
    _require(op.conv.weight.shape == (channels, 1, op.taps), "its convolution does not fit")
    _require(0 < op.taps <= MAX_TAPS, f"its convolution has more than {MAX_TAPS} taps")
    _check_vector(op.conv.bias, channels, "the convolution's bias")


def _check_short_conv(op: ShortConv, width: int) -> None:
    _check_shapes(op, {"qkv": [(3 * width, width)], "out": [(width, width)]})
    _check_convolution(op, width)


def _check_delta_net(op: GatedDeltaNet, width: int) -> None:
    dims = op.key_dim, op.value_dim
    _require(0 < min(dims) <= max(dims) <= MAX_HEAD_DIM, f"the head sizes {dims} are not between 1 and {MAX_HEAD_DIM}")
    heads, keys, values = op.value_heads, op.key_heads * op.key_dim, op.value_heads * op.value_dim
    _require(0 < op.key_heads <= heads and heads % op.key_heads == 0, f"{heads} heads cannot share {op.key_heads} keys")
    rows = [features(each)[0] for each in op.inputs]
    _require(len(rows) <= 4 and sum(rows) == 2 * (keys + values + heads), f"the input projections {rows} do not fit")
    _check_shapes(op, {"qkv": [(each, width) for each in rows], "out": [(width, values)]})
    _check_convolution(op, 2 * keys + values)
    _check_vector(op.a_log, heads, "a_log")
    _check_vector(op.dt_bias, heads, "dt_bias")
    _check_norm(op.norm, op.value_dim)


_CHECKS: dict[type, Callable[[Any, int], None]] = {
    Attention: _check_attention,
    MLP: _check_mlp,
    Experts: _check_experts,
    ShortConv: _check_short_conv,
    GatedDeltaNet: _check_delta_net,
}


def check_adapters(linear: Any) -> None:
    rows, cols = features(linear)
    for a, b, _ in adapters_of(linear):
        rank = features(a)[0]
        fits = rank > 0 and features(a) == (rank, cols) and features(b) == (rows, rank) and a.bias is None
        _require(
            fits and not hasattr(a.weight, "matrix") and not hasattr(b.weight, "matrix"), "an adapter does not fit"
        )


def check_layer(layer: Layer) -> None:
    _require(isinstance(layer, Layer), f"its description is a {type(layer).__name__}, not a Layer or a Block")
    _require(len(layer.sublayers) > 0, "its description has no sublayers")
    for sublayer in layer.sublayers:
        is_known = isinstance(sublayer, Sublayer) and isinstance(sublayer.op, tuple(_CHECKS))
        _require(is_known, "its description holds something other than a Sublayer of an op such as Attention or MLP")
        if isinstance(sublayer.op, Experts):
            _require(sublayer.op.up.ndim == sublayer.op.down.ndim == 3, "its experts are no stacks of matrices")
    _require(not layer.sublayers[0].shares_input, "its first sublayer has none before it to share an input with")
    _require(not layer.sublayers[-1].joins_next, "its last sublayer has none after it to join")
    width = layer.width
    for sublayer in layer.sublayers:
        next(check for kind, check in _CHECKS.items() if isinstance(sublayer.op, kind))(sublayer.op, width)
        _require(sublayer.scale is None or sublayer.gate is None, "a sublayer has both a scale and a gate")
        for norm in (sublayer.pre_norm, sublayer.post_norm, sublayer.joint_norm, sublayer.sum_norm):
            _check_norm(norm, width)
        _check_vector(sublayer.scale, width, "a layer scale")
        _check_vector(sublayer.gate, 1, "a gate")
        _check_vector(sublayer.sum_scale, 1, "the scale of a sum")
    for linear in layer.linears:
        check_adapters(linear)
    places = [(each.op.layer_idx, each.op.source) for each in layer.attentions if each.op.layer_idx is not None]
    _require(len(set(places)) == len(places), "two of its attentions have the same layer_idx")
