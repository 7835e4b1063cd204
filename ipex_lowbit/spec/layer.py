"""A layer as a list of sublayers, and the ops and norms that those hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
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

    @property
    def is_cross(self) -> bool:
        return self.source == "cross"

    @property
    def roles(self) -> dict[str, tuple[nn.Module, ...]]:
        return {"qkv": self.qkv, "out": (self.out,)}

    @property
    def linear_groups(self) -> list[tuple[nn.Module, ...]]:
        """The linears that read one input each. The first group reads the op's own input."""
        return [self.qkv[:1], self.qkv[1:], (self.out,)] if self.is_cross else [self.qkv, (self.out,)]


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

    @property
    def roles(self) -> dict[str, tuple[nn.Module, ...]]:
        return {"up": self.inputs, "down": (self.down,)}

    @property
    def linear_groups(self) -> list[tuple[nn.Module, ...]]:
        return [self.inputs, (self.down,)]


@dataclass(frozen=True, eq=False)
class Sublayer(Generic[Op]):
    """sum_norm(x + post_norm(op(pre_norm(x))) * scale), where the scale is per channel, or is tanh(gate)."""

    pre_norm: Norm | None
    op: Op
    post_norm: Norm | None = None
    scale: Tensor | None = None
    gate: Tensor | None = None
    sum_norm: Norm | None = None
    shares_input: bool = False  # The op reads what the sublayer before it read, and not that one's sum.


Branch = Sublayer  # The name that goes with `Block`.


@dataclass(frozen=True, eq=False)
class Layer:
    """Sublayers that run in order."""

    sublayers: Sequence[Sublayer[Any]]

    @property
    def width(self) -> int:
        first = self.sublayers[0].op
        return features(first.out if isinstance(first, Attention) else first.down)[0]

    @property
    def attentions(self) -> list[Sublayer[Attention]]:
        return [each for each in self.sublayers if isinstance(each.op, Attention)]

    @property
    def roles(self) -> dict[str, tuple[nn.Module, ...]]:
        """All linears, by the names that `static_activations` uses."""
        found: dict[str, tuple[nn.Module, ...]] = {}
        for role, linears in (pair for each in self.sublayers for pair in each.op.roles.items()):
            found[role] = (*found.get(role, ()), *linears)
        return found

    def with_masking(self, causal: bool, window: int | None) -> "Layer":
        """This layer with another rule for which keys its self attention sees."""
        return Layer(
            [
                replace(each, op=replace(each.op, causal=causal, window=window))
                if isinstance(each.op, Attention) and not each.op.is_cross
                else each
                for each in self.sublayers
            ]
        )


@dataclass(frozen=True, eq=False)
class Block(Layer):
    """The usual layer: attention, and then an MLP."""

    sublayers: Sequence[Sublayer[Any]] = field(init=False, repr=False)
    attention: Branch[Attention]
    mlp: Branch[MLP]
    parallel: bool = False  # Both branches read the layer's input.

    def __post_init__(self) -> None:
        mlp = replace(self.mlp, shares_input=True) if self.parallel else self.mlp
        object.__setattr__(self, "sublayers", (self.attention, mlp))


def features(linear: Any) -> tuple[int, int]:
    """A linear's rows and columns."""
    if not isinstance(linear, nn.Linear):
        raise Unsupported(f"a projection is wrapped or replaced by {type(linear).__module__}.{type(linear).__name__}")
    return linear.out_features, linear.in_features
