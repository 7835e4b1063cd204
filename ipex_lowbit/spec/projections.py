"""The matrices that an op multiplies by: a linear, a linear under LoRA adapters, or a bare weight."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..errors import Unsupported

MAX_ADAPTERS = 64


@dataclass(frozen=True, eq=False)
class Dense:
    """A float matrix that is no module's whole job, such as a router's."""

    weight: Tensor
    bias: Tensor | None = None

    @property
    def out_features(self) -> int:
        return self.weight.shape[0]

    @property
    def in_features(self) -> int:
        return self.weight.shape[1]

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)


class Adapter(NamedTuple):
    """b(a(x)) * scale is added to a linear's output."""

    a: Any
    b: Any
    scale: float


def is_lora(module: Any) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


def base_of(projection: Any) -> Any:
    return projection.base_layer if is_lora(projection) else projection


def adapters_of(projection: Any) -> list[Adapter]:
    """The adapters that PEFT's forward would add now."""
    if not is_lora(projection):
        return []
    if projection.merged and projection.disable_adapters:
        raise Unsupported("a merged adapter is disabled, which its stock forward has yet to undo")
    if projection.merged or projection.disable_adapters:
        return []
    names = [name for name in projection.active_adapters if name in projection.lora_A]
    if variants := [type(projection.lora_variant[name]).__name__ for name in names if name in projection.lora_variant]:
        raise Unsupported(f"an adapter is a {variants[0]}, and not plain LoRA")
    if len(names) > MAX_ADAPTERS:
        raise Unsupported(f"more than {MAX_ADAPTERS} adapters are active")
    return [Adapter(projection.lora_A[name], projection.lora_B[name], projection.scaling[name]) for name in names]


def features(projection: Any) -> tuple[int, int]:
    """A projection's rows and columns."""
    linear = base_of(projection)
    if not isinstance(linear, nn.Linear | Dense):
        raise Unsupported(f"a projection is wrapped or replaced by {type(linear).__module__}.{type(linear).__name__}")
    return linear.out_features, linear.in_features
