"""What the low-bit Linear and Embedding share: one tensor of packed bytes, named `weight`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import Format, get_format
from .casts import Conversion, destination, sparing


class PackedModule(nn.Module):
    """A device's back end may repack `weight`, and then marks it with a `resident`. `packed()` undoes that."""

    weight: Tensor
    format_name: str
    stock_class: type[nn.Module]
    tied_with: list["PackedModule"]  # The modules that were made with this tensor, this one included.

    @property
    def format(self) -> Format:
        return get_format(self.format_name)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def packed(self) -> Tensor:
        """The weight in the stored layout, checked against the module's shape."""
        self._restore_layout()
        weight, shape = self.weight, self.format.shape(*self.matrix_shape)
        if weight.shape != shape or weight.dtype not in (torch.uint8, torch.int8) or not weight.is_contiguous():
            raise ValueError(
                f"The weight of {self} should be contiguous packed bytes of shape {shape}, but is {weight.dtype} of "
                f"shape {tuple(weight.shape)}. To edit weights, start from ipex_lowbit.dequantize(model)."
            )
        return weight

    def dequantized(self) -> Tensor:
        return self.format.dequantize(self.packed().detach(), self.matrix_shape[1])

    def replace_weight(self, tensor: Tensor) -> nn.Parameter:
        """Puts `tensor` in the weight's place, here and in the modules tied to this one."""
        old, new = self.weight, nn.Parameter(tensor, requires_grad=False)
        for module in [each for each in self.tied_with if each.weight is old]:
            module.weight = new
        return new

    def _restore_layout(self) -> None:
        if resident := getattr(self.weight, "resident", None):
            resident.leave()

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        if destination(fn, self.weight.dtype, self.weight.device)[1] != self.weight.device:
            self.replace_weight(self._shared_if_equal(fn(self.packed().detach())))
        # The weight sits out: `Module.type` would cast even bytes, and some conversions would untie it.
        weight, self._parameters["weight"] = self._parameters["weight"], None
        try:
            return super()._apply(
                sparing(fn, list(self.buffers(recurse=False)) if isinstance(self, nn.Linear) else []), recurse
            )
        finally:
            self._parameters["weight"] = weight

    def _shared_if_equal(self, moved: Tensor) -> Tensor:
        """A head that comes back to its `cpu_embedding` shares that tensor again."""
        waiting = (each.weight for each in self.tied_with if each.weight.is_cpu and moved.is_cpu)
        return next((weight.detach() for weight in waiting if torch.equal(weight, moved)), moved)

    def __getstate__(self) -> dict[str, Any]:
        self._restore_layout()
        return super().__getstate__()

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._restore_layout()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._restore_layout()
        super()._load_from_state_dict(*args, **kwargs)


def packed_modules(model: nn.Module) -> Iterable[tuple[str, PackedModule]]:
    return ((name, module) for name, module in model.named_modules() if isinstance(module, PackedModule))
