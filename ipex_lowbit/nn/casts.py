"""Keeps RoPE's frequencies in float32 through `.to()`, `.half()` and other casts, which all go through `_apply`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .bound import Bound

Conversion = Callable[[Tensor], Tensor]


def destination(convert: Conversion, dtype: torch.dtype, device: torch.device) -> tuple[torch.dtype, torch.device]:
    """Returns the dtype and device that `convert` would give a tensor of this dtype and device."""
    probe = convert(torch.empty(0, dtype=dtype, device=device))
    return probe.dtype, probe.device


def _keeping_dtypes(convert: Conversion, kept: list[Tensor]) -> Conversion:
    """Returns a conversion like `convert`, except that the tensors in `kept` keep their dtype."""

    def convert_one(tensor: Tensor) -> Tensor:
        if any(tensor is each for each in kept):
            dtype, device = destination(convert, tensor.dtype, tensor.device)
            if dtype != tensor.dtype:
                return tensor.to(device)
        return convert(tensor)

    return convert_one


def _frequencies(module: nn.Module) -> list[Tensor]:
    return [tensor for name, tensor in module._buffers.items() if name.endswith("inv_freq") and tensor is not None]


def _apply_sparing_frequencies(module: Any, convert: Conversion, recurse: bool = True) -> nn.Module:
    return type(module)._apply(module, _keeping_dtypes(convert, _frequencies(module)), recurse)


def _recompute_frequencies(module: Any) -> None:
    """Rebuilds the frequencies of a model that was cast before it was optimized, as reloading it would."""
    if hasattr(module, "rope_type") and any(tensor.dtype != torch.float32 for tensor in _frequencies(module)):
        for name, fresh in type(module)(module.config).named_buffers(recurse=False):
            module._buffers[name] = fresh.to(module._buffers[name].device)


def protect_rope(model: nn.Module, wanted: bool = True) -> None:
    """Makes casts skip RoPE's frequencies, or undoes that. In 16 bits they give distant positions the wrong angle."""
    for module in model.modules():
        if wanted and _frequencies(module):
            _recompute_frequencies(module)
            vars(module)["_apply"] = Bound(_apply_sparing_frequencies, module)
        elif _frequencies(module):
            vars(module).pop("_apply", None)
