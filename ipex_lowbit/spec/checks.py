"""Checks that the parts of a description fit together. Native code relies on it."""

from torch import Tensor

from ..errors import Unsupported
from .layer import Block, Norm, features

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


def check_block(block: Block) -> None:
    attention, mlp, width = block.attention.op, block.mlp.op, block.width
    dim = attention.head_dim
    _require(0 < dim <= MAX_HEAD_DIM, f"the head size {dim} is not between 1 and {MAX_HEAD_DIM}")
    heads, kv_heads = attention.heads, attention.kv_heads
    _require(0 < kv_heads <= heads and heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} KV heads")
    _require(attention.window is None or attention.window > 0, "the window is not positive")

    cross, inner = attention.source == "cross", features(mlp.down)[1]
    _require(not (cross and attention.causal), "cross attention cannot be causal")
    source_width = features(attention.qkv[-1])[1] if cross else width
    split = [(heads * dim, width)] + [(kv_heads * dim, source_width)] * 2
    packed = [((heads + 2 * kv_heads) * dim, width)]
    expected = {
        "qkv": packed if len(attention.qkv) == 1 and not cross else split,
        "out": [(width, heads * dim)],
        "up": [(2 * inner, width)] if mlp.packed_gate else [(inner, width)] * len(mlp.inputs),
        "down": [(width, inner)],
    }
    for role, linears in block.roles.items():
        shapes = [features(linear) for linear in linears]
        _require(shapes == expected[role] and min(map(min, shapes)) > 0, f"the {role} projections {shapes} do not fit")

    for branch in (block.attention, block.mlp):
        _require(branch.pre_norm is not None, "a branch has no norm before it")
        _require(branch.scale is None or branch.gate is None, "a branch has both a scale and a gate")
        _check_norm(branch.pre_norm, width)
        _check_norm(branch.post_norm, width)
        _check_vector(branch.scale, width, "a layer scale")
        _check_vector(branch.gate, 1, "a gate")
    _require(not block.parallel or block.attention.pre_norm is block.mlp.pre_norm, "parallel branches have two norms")
    whole = attention.qk_norm_scope == "width"
    _check_norm(attention.q_norm, heads * dim if whole else dim)
    _check_norm(attention.k_norm, kv_heads * dim if whole else dim)
    _require(bool(mlp.activation_name), "the activation is unknown")
