"""Checks that the parts of a description fit together. Native code relies on it."""

from torch import Tensor

from ..errors import Unsupported
from .layer import MLP, Attention, Layer, Norm, Sublayer, features

MAX_HEAD_DIM = 512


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


def _check_shapes(op: Attention | MLP, expected: dict[str, list[tuple[int, int]]]) -> None:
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
    split = [(heads * dim, width)] + [(kv_heads * dim, source_width)] * 2
    packed = [((heads + 2 * kv_heads) * dim, width)]
    _check_shapes(op, {"qkv": packed if len(op.qkv) == 1 and not op.is_cross else split, "out": [(width, heads * dim)]})
    spans_heads = op.qk_norm_scope == "width"
    _check_norm(op.q_norm, heads * dim if spans_heads else dim)
    _check_norm(op.k_norm, kv_heads * dim if spans_heads else dim)


def _check_mlp(op: MLP, width: int) -> None:
    inner = features(op.down)[1]
    up = [(2 * inner, width)] if op.packed_gate else [(inner, width)] * len(op.inputs)
    _check_shapes(op, {"up": up, "down": [(width, inner)]})
    _require(bool(op.activation_name), "the activation is unknown")


def check_layer(layer: Layer) -> None:
    _require(isinstance(layer, Layer), f"its description is a {type(layer).__name__}, not a Layer or a Block")
    _require(len(layer.sublayers) > 0, "its description has no sublayers")
    for sublayer in layer.sublayers:
        is_known = isinstance(sublayer, Sublayer) and isinstance(sublayer.op, Attention | MLP)
        _require(is_known, "its description holds something other than a Sublayer of an Attention or an MLP")
    _require(not layer.sublayers[0].shares_input, "its first sublayer has none before it to share an input with")
    width = layer.width
    for sublayer in layer.sublayers:
        (_check_attention if isinstance(sublayer.op, Attention) else _check_mlp)(sublayer.op, width)
        _require(sublayer.scale is None or sublayer.gate is None, "a sublayer has both a scale and a gate")
        for norm in (sublayer.pre_norm, sublayer.post_norm, sublayer.sum_norm):
            _check_norm(norm, width)
        _check_vector(sublayer.scale, width, "a layer scale")
        _check_vector(sublayer.gate, 1, "a gate")
    places = [each.op.layer_idx for each in layer.attentions if each.op.layer_idx is not None]
    _require(len(set(places)) == len(places), "two of its attentions have the same layer_idx")
