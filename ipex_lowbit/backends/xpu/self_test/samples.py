"""Random stand-ins for a call's tensors, so that a verdict depends on no model's values."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....spec import Norm
from ..operands import Outputs

Pairs = list[tuple[Tensor, Tensor]]


class Samples:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self._generator = device, dtype, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None, mean: float = 0, spread: float = 1) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu") * spread + mean
        return values.to(dtype or self.dtype).to(self.device)

    def like(self, parameter: Tensor | None, mean: float = 0) -> Any:
        return None if parameter is None else self(*parameter.shape, dtype=parameter.dtype, mean=mean, spread=0.25)

    def norm(self, norm: Norm | None) -> Any:
        return norm and replace(norm, weight=self.like(norm.weight, 1 - norm.offset), bias=self.like(norm.bias))

    def outputs(self, given: Outputs, tokens: int) -> Outputs:
        return Outputs(self(tokens, given.values.shape[1], dtype=given.values.dtype), self.like(given.bias))


def path_name(subject: str, dtype: torch.dtype, **traits: object) -> str:
    """Names a path by all that makes it another kernel. A trait that is false or None is left out."""
    listed = [str(dtype).removeprefix("torch.")]
    for name, value in traits.items():
        if isinstance(value, Norm):
            value = value.kind + " unweighted" * (value.weight is None) + " biased" * (value.bias is not None)
        if value is True or isinstance(value, Tensor):
            listed.append(name)
        elif value:
            listed.append(f"{name} {value}")
    return f"{subject} ({', '.join(listed).replace('_', ' ')})"
