"""A layer as a list of sublayers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from .collectives import Ranks
from .feed_forward import MLP, Experts
from .mixers import Attention, Recurrent
from .norm import Norm
from .projections import Dense

Op = TypeVar("Op")


@dataclass(frozen=True, eq=False)
class Sublayer(Generic[Op]):
    """sum_norm(x + post_norm(op(pre_norm(x))) * scale * multiplier) * sum_scale

    The scale is per channel, or is tanh(gate).
    """

    pre_norm: Norm | None
    op: Op
    post_norm: Norm | None = None
    scale: Tensor | None = None
    gate: Tensor | None = None
    sum_norm: Norm | None = None
    shares_input: bool = False  # The op reads what the sublayer before it read, and not that one's sum.
    multiplier: float = 1
    sum_scale: Tensor | None = None  # One number.
    # Its output goes no further than post_norm. The next sublayer adds it to its own, and applies `joint_norm` to both.
    joins_next: bool = False
    joint_norm: Norm | None = None
    summed_over: Ranks | None = None  # The op is one rank's shard. The shards' outputs are summed before post_norm.


Branch = Sublayer  # The name that goes with `Block`.


@dataclass(frozen=True, eq=False)
class Layer:
    """Sublayers that run in order."""

    sublayers: Sequence[Sublayer[Any]]

    @property
    def width(self) -> int:
        return self.sublayers[0].op.width

    @property
    def ops(self) -> list[Any]:
        return [each.op for each in self.sublayers]

    @property
    def attentions(self) -> list[Sublayer[Attention]]:
        return [each for each in self.sublayers if isinstance(each.op, Attention)]

    @property
    def recurrents(self) -> list[Recurrent]:
        return [op for op in self.ops if isinstance(op, Recurrent)]

    @property
    def roles(self) -> dict[str, tuple[nn.Module, ...]]:
        """The linears that carry the hidden states, by the names that `static_activations` uses."""
        found: dict[str, tuple[nn.Module, ...]] = {}
        for role, linears in (pair for op in self.ops for pair in op.roles.items()):
            found[role] = (*found.get(role, ()), *linears)
        return found

    @property
    def linears(self) -> list[Any]:
        """Those of `roles`, and the modules that route and gate."""
        routers = (op.router.linear for op in self.ops if isinstance(op, Experts))
        gates = (op.output_gate for op in self.ops if isinstance(op, MLP) and op.output_gate is not None)
        found = (*(each for linears in self.roles.values() for each in linears), *routers, *gates)
        return [each for each in found if not isinstance(each, Dense)]

    def with_attention(self, **changes: Any) -> "Layer":
        """This layer with other values in some fields of each attention."""
        own = self.attentions
        return Layer(
            [replace(each, op=replace(each.op, **changes)) if each in own else each for each in self.sublayers]
        )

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

    def without_cross_attention(self) -> "Layer":
        return Layer([each for each in self.sublayers if not (isinstance(each.op, Attention) and each.op.is_cross)])


@dataclass(frozen=True, eq=False)
class Block(Layer):
    """The usual layer: attention, and then an MLP or experts."""

    sublayers: Sequence[Sublayer[Any]] = field(init=False, repr=False)
    attention: Branch[Attention]
    mlp: Branch[MLP] | Branch[Experts]
    parallel: bool = False  # Both branches read the layer's input.

    def __post_init__(self) -> None:
        mlp = replace(self.mlp, shares_input=True) if self.parallel else self.mlp
        object.__setattr__(self, "sublayers", (self.attention, mlp))
