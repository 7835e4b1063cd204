"""A norm over the last dimension."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from .probes import identify_norm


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
