"""Linears with packed weights. The output has the input's dtype."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import backends
from ..formats.matrix import Operand
from ..transformers_internals import Conv1D
from .packed import PackedModule
from .weight import PackedWeight


def _multiply(module: PackedModule, x: Tensor, weight: PackedWeight, transposed: bool) -> Tensor:
    matrix, bias = weight.matrix, module.bias
    if not x.is_floating_point() or x.shape[-1:] != (matrix.cols,):
        raise ValueError(f"{module} takes floats of shape (..., {matrix.cols}), not {x.dtype} {tuple(x.shape)}.")
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, weight, bias)):
        # Autograd derives the gradients itself from a matmul with the weight's values.
        operand = weight.to(x.dtype)
        rows = F.linear(x.reshape(-1, matrix.cols), operand.T if transposed else operand, bias)
        return rows.view(*x.shape[:-1], matrix.rows)
    return backends.linear(Operand(matrix, bias), x)


class LowBitLinear(PackedModule, nn.Linear):
    stock_class = nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if self._may_skip_stock_forward(weight, input) and not weight.transposed:
            return _multiply(self, input, weight, False)
        return super().forward(input)


class LowBitConv1D(PackedModule, Conv1D):
    """GPT-2's linear, whose weight is [inputs, outputs]."""

    stock_class = Conv1D

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if self._may_skip_stock_forward(weight, x) and weight.transposed:
            return _multiply(self, x, weight, True)
        return super().forward(x)

    __repr__ = nn.Module.__repr__
