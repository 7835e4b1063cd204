"""Turns stock modules into packed ones and back, in place, so that hooks and references to them stay valid."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import Format
from ..formats.matrix import PackedMatrix
from ..introspection import stock_class
from ..transformers_internals import Conv1D
from .embedding import LowBitEmbedding
from .linear import LowBitConv1D, LowBitLinear
from .packed import matrix_shape, packed_class, packed_weight
from .subclasses import only_multiplies
from .weight import PackedWeight

_PLAIN_CLASSES = tuple(each.stock_class for each in (LowBitLinear, LowBitEmbedding, LowBitConv1D))


def has_matrix(module: nn.Module) -> bool:
    return isinstance(module, _PLAIN_CLASSES)


def why_not_packable(module: Any) -> str | None:
    """Returns the reason why a module that `has_matrix` cannot be packed, or None if it can."""
    if packed_weight(module) is not None:
        return None
    weight = module._parameters.get("weight")
    if weight is None or getattr(module, "max_norm", None) is not None:
        return "its weight is computed or renormalised on the fly"
    if "forward" in vars(module) and "_old_forward" not in vars(module):
        return "its forward is replaced"
    if weight.ndim != 2 or not weight.numel():
        return "its weight is empty or no matrix"
    kind = stock_class(module)
    if kind not in _PLAIN_CLASSES and not only_multiplies(module, kind, matrix_shape(module)):
        return f"{kind.__name__} does more with its weight than a plain Linear or Embedding"
    return None


def as_matrix(module: nn.Module, weight: Tensor) -> Tensor:
    """Returns a stock module's weight as [outputs, inputs]."""
    return weight.detach().T if isinstance(module, Conv1D) else weight.detach()


def _set_class(module: Any, kind: type[nn.Module]) -> None:
    module.__class__ = kind
    if "_old_forward" in vars(module):  # accelerate's hook holds the forward of the old class.
        module._old_forward = kind.forward.__get__(module)


def match_class(module: nn.Module) -> None:
    """Switches a module that `has_matrix` to its packed or stock class, whichever fits its current weight."""
    stock = stock_class(module)
    kind = stock if packed_weight(module) is None else packed_class(stock)
    if kind is not type(module):
        _set_class(module, kind)


def install_matrix(modules: Sequence[Any], matrix: PackedMatrix, dtype: torch.dtype) -> None:
    """Makes modules that share a weight into packed ones that share `matrix`, which reads as `dtype`."""
    weight = nn.Parameter(PackedWeight.of(matrix, dtype, isinstance(modules[0], Conv1D)), requires_grad=False)
    for module in modules:
        module._parameters["weight"] = weight
        match_class(module)


def install(modules: Sequence[Any], format: Format, packed: Tensor, dtype: torch.dtype) -> None:
    install_matrix(modules, PackedMatrix(format, matrix_shape(modules[0])[1], packed), dtype)
