"""What `.to()`, `.half()` and their like must leave alone. They all reach a module through its `_apply`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .bound import Bound

Conversion = Callable[[Tensor], Tensor]


def destination(convert: Conversion, dtype: torch.dtype, device: torch.device) -> tuple[torch.dtype, torch.device]:
    """Where a conversion would take a tensor of that dtype and device."""
    probe = convert(torch.empty(0, dtype=dtype, device=device))
    return probe.dtype, probe.device


def _sparing(convert: Conversion, spared: list[Tensor]) -> Conversion:
    """`convert`, except that the `spared` tensors keep their dtype."""

    def convert_one(tensor: Tensor) -> Tensor:
        if any(tensor is each for each in spared):
            dtype, device = destination(convert, tensor.dtype, tensor.device)
            if dtype != tensor.dtype:
                return tensor.to(device)
        return convert(tensor)

    return convert_one


def _frequencies(module: nn.Module) -> list[Tensor]:
    return [tensor for name, tensor in module._buffers.items() if name.endswith("inv_freq") and tensor is not None]


def _apply_sparing_frequencies(module: Any, convert: Conversion, recurse: bool = True) -> nn.Module:
    return type(module)._apply(module, _sparing(convert, _frequencies(module)), recurse)


def _recompute_frequencies(module: Any) -> None:
    """For a model that was cast before it was optimized. A reload would make them afresh too."""
    if hasattr(module, "rope_type") and any(tensor.dtype != torch.float32 for tensor in _frequencies(module)):
        for name, fresh in type(module)(module.config).named_buffers(recurse=False):
            module._buffers[name] = fresh.to(module._buffers[name].device)


def protect_rope(model: nn.Module, wanted: bool = True) -> None:
    """In 16 bits, RoPE's frequencies would turn far positions by the wrong angle."""
    for module in model.modules():
        if wanted and _frequencies(module):
            _recompute_frequencies(module)
            vars(module)["_apply"] = Bound(_apply_sparing_frequencies, module)
        elif _frequencies(module):
            vars(module).pop("_apply", None)
