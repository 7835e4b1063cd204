"""The ops that take each token by itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from .norm import Norm
from .probes import identify_activation
from .projections import features


@dataclass(frozen=True, eq=False)
class MLP:
    """down(activation(up(x))), or with a gate down(activation(gate(x)) * up(x))."""

    up: nn.Module
    down: nn.Module
    activation: Callable[[Tensor], Tensor]
    gate: nn.Module | None = None
    packed_gate: bool = False  # The first half of `up` is the gate.
    output_gate: nn.Module | None = None  # The sigmoid of its one output multiplies the result.
    takes_layer_input: bool = False  # The layer's `per_layer_input` multiplies the activation.

    @property
    def width(self) -> int:
        return features(self.down)[0]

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
class Router:
    """Chooses the `top_k` experts with the highest scores, and weights them by those scores."""

    linear: Any  # A linear or a `Dense`.
    top_k: int
    renormalizes: bool = True  # The chosen scores are divided by their sum, which makes a softmax one over the chosen.
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    norm: Norm | None = None  # It takes the place of the sublayer's pre_norm for the router.
    logit_scale: float = 1
    choice_bias: Tensor | None = None  # It is added to the scores for the choice alone.
    weight_scale: float = 1
    expert_scales: Tensor | None = None


class ClampedSwiGLU(NamedTuple):
    """gate * sigmoid(gate * sharpness) * (up + 1), where gate is at most `limit`, and up is within it."""

    limit: float
    sharpness: float


@dataclass(frozen=True, eq=False)
class Experts:
    """A weighted sum of some of many MLPs, whose matrices are stacked as [experts, outputs, inputs]."""

    router: Router
    up: Tensor
    down: Tensor
    activation: Callable[[Tensor], Tensor] | ClampedSwiGLU
    gate: Literal["packed", "interleaved"] | None = "packed"  # The first half of up's outputs, or the even ones.
    transposed: bool = False  # The stacks are [experts, inputs, outputs].
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def shape_of(self, stack: Tensor) -> tuple[int, int]:
        """One expert's outputs and inputs."""
        return (stack.shape[2], stack.shape[1]) if self.transposed else (stack.shape[1], stack.shape[2])

    @property
    def width(self) -> int:
        return self.shape_of(self.down)[0]

    @property
    def activation_name(self) -> str:
        return "silu" if isinstance(self.activation, ClampedSwiGLU) else identify_activation(self.activation)

    @property
    def roles(self) -> dict[str, tuple[nn.Module, ...]]:
        return {}

    @property
    def linear_groups(self) -> list[tuple[nn.Module, ...]]:
        return [()]
