"""A Linear with packed weights."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import backends
from .packed import PackedModule


class _WithGradient(torch.autograd.Function):
    """Gradients reach the input and the bias through the dequantized weights, which is all that adapters need."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, module: "LowBitLinear") -> Tensor:
        ctx.module = module
        return backends.linear(module, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[1] else None
        return grad @ ctx.module.dequantized().to(grad.dtype), bias_grad, None


class LowBitLinear(PackedModule, nn.Linear):
    """The output has the input's dtype.

    Under w8a8 it has two float32 buffers: `input_scale` multiplies each input channel before the rounding, and
    `static_scale` is the step of that rounding, or 0 for a step per token.
    """

    input_scale: Tensor
    static_scale: Tensor

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def dequantized(self) -> Tensor:
        weights = super().dequantized()
        return weights * self.input_scale if self.format_name == "w8a8" else weights

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_floating_point() or input.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"{self} takes floats of shape (..., {self.in_features}), not {input.dtype} {tuple(input.shape)}."
            )
        if torch.is_grad_enabled() and (input.requires_grad or (self.bias is not None and self.bias.requires_grad)):
            return _WithGradient.apply(input, self.bias, self)
        return backends.linear(self, input)

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, format={self.format_name}"
