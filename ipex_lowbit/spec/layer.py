"""What a transformer layer is made of. Architectures fill this in, and back ends run it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from torch import Tensor, nn

from ..errors import Unsupported
from .probes import identify_activation, identify_norm

Op = TypeVar("Op")


@dataclass(frozen=True, eq=False)
class Norm:
    """normalized(x) * (weight + offset) + bias"""

    kind: Literal["rms", "layer"]
    weight: Tensor | None
    bias: Tensor | None = None
    eps: float = 1e-6
    offset: float = 0

    @classmethod
    def of(cls, module: nn.Module) -> "Norm":
        """Recognises an RMS or layer norm by what it computes, whatever its class."""
        kind, eps, offset = identify_norm(module)
        return cls(kind, getattr(module, "weight", None), getattr(module, "bias", None), eps, offset)

    @classmethod
    def if_any(cls, module: nn.Module | None) -> "Norm | None":
        return None if module is None or type(module) is nn.Identity else cls.of(module)


@dataclass(frozen=True, eq=False)
class Attention:
    """RoPE needs no field: a layer that takes `position_embeddings` gets rotate-half on their channels."""

    qkv: tuple[nn.Module, ...]  # Three linears, or one whose outputs are Q, K and V in a row.
    out: nn.Module
    head_dim: int
    scale: float
    causal: bool
    layer_idx: int | None = None  # Its place in the KV cache.
    window: int | None = None
    softcap: float | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    qk_norm_scope: Literal["head", "width"] = "head"
    source: Literal["self", "cross"] = "self"
    keys_are_polled: bool = False  # The model asks the cache for `keys` at every step, only to see if there are any.

    @property
    def heads(self) -> int:
        return features(self.out)[1] // self.head_dim

    @property
    def kv_heads(self) -> int:
        return (sum(features(linear)[0] for linear in self.qkv) // self.head_dim - self.heads) // 2


@dataclass(frozen=True, eq=False)
class MLP:
    """down(activation(up(x))), or with a gate down(activation(gate(x)) * up(x))."""

    up: nn.Module
    down: nn.Module
    activation: Callable[[Tensor], Tensor]
    gate: nn.Module | None = None
    packed_gate: bool = False  # The first half of `up` is the gate.

    @property
    def inputs(self) -> tuple[nn.Module, ...]:
        return (self.up,) if self.gate is None else (self.gate, self.up)

    @property
    def activation_name(self) -> str:
        return identify_activation(self.activation)


@dataclass(frozen=True, eq=False)
class Branch(Generic[Op]):
    """x + post_norm(op(pre_norm(x))) * scale, where the scale is per channel, or is tanh(gate)."""

    pre_norm: Norm
    op: Op
    post_norm: Norm | None = None
    scale: Tensor | None = None
    gate: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Block:
    attention: Branch[Attention]
    mlp: Branch[MLP]
    parallel: bool = False  # Both branches read the one normed input.

    @property
    def width(self) -> int:
        return features(self.attention.op.out)[0]

    @property
    def roles(self) -> dict[str, tuple[nn.Module, ...]]:
        attention, mlp = self.attention.op, self.mlp.op
        return {"qkv": attention.qkv, "out": (attention.out,), "up": mlp.inputs, "down": (mlp.down,)}


def features(linear: Any) -> tuple[int, int]:
    """A linear's rows and columns."""
    if not isinstance(linear, nn.Linear):
        raise Unsupported(f"a projection is wrapped or replaced by {type(linear).__module__}.{type(linear).__name__}")
    return linear.out_features, linear.in_features
