"""A packed weight in its model's state dict: its bytes, and beside them the name of their format."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..formats import FORMATS
from .matrix import W8A8_SCALES, PackedMatrix
from .readonly import ReadOnly, aten
from .weight import PackedWeight

FORMAT_KEY = "weight_format"
ENTRY_NAMES = ("weight", FORMAT_KEY, *W8A8_SCALES)
_CASTS = (Tensor.to, Tensor.type, Tensor.type_as, Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.double)


class PackedBytes(ReadOnly):
    """Savers take it for the plain bytes that it holds. A cast to floats gives the weight that they stand for."""

    weight: PackedWeight

    @classmethod
    def of(cls, weight: PackedWeight) -> "PackedBytes":
        entry = cls(weight.matrix.packed_for_others())
        entry.weight = PackedWeight.of(weight.matrix, weight.dtype, weight.transposed)
        return entry

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _CASTS and isinstance(args[0], cls):
                probe = func(args[0].held.new_empty(0), *args[1:], **kwargs)
                if isinstance(probe, Tensor) and probe.is_floating_point():
                    return args[0].weight.to(probe.device, probe.dtype)
            return func(*args, **kwargs)

    @classmethod
    def read(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in (aten.detach.default, aten.alias.default, aten.clone.default):
            return cls.of(args[0].weight)
        if func is aten._to_copy.default and kwargs.get("dtype") in (None, torch.uint8):
            return cls.of(args[0].weight.to(kwargs.get("device") or args[0].device))
        _refuse_floats((args, kwargs))
        return _refuse_floats(super().read(func, args, kwargs))


def _refuse_floats(values: Any) -> Any:
    if any(isinstance(each, Tensor) and each.is_floating_point() for each in tree_leaves(values)):
        raise ValueError(
            "This entry of a state dict holds packed bytes, which are not the weight's values. Call its float(), or "
            "take the state dict of ipex_lowbit.dequantize(model)."
        )
    return values


def entries(weight: PackedWeight) -> dict[str, Tensor]:
    """By their names within the module."""
    name = torch.tensor(list(weight.matrix.format.name.encode()), dtype=torch.uint8, device="cpu")
    scales = {key: scale.clone() for key, scale in weight.matrix.scales.items()}
    return {"weight": PackedBytes.of(weight), FORMAT_KEY: name, **scales}


def _whole_bytes(tensor: Tensor) -> Tensor:
    """A file's tensors may have been cast along with the floats, which keeps every byte."""
    if tensor.dtype in (torch.uint8, torch.int8):
        return tensor.view(torch.uint8)
    if tensor.element_size() == 1 or not torch.equal(exact := tensor.to(torch.uint8), tensor):
        raise ValueError(f"its packed bytes were changed by arithmetic or by a cast to {tensor.dtype}")
    return exact


def holds_bytes(given: dict[str, Tensor], current: PackedMatrix) -> bool:
    """Whether a module's entries are a packed weight, and not float values."""
    value = given["weight"]
    if isinstance(value, PackedWeight) or not value.is_floating_point():
        return True
    return FORMAT_KEY in given and value.shape == current.format.shape(current.rows, current.cols)


def matrix_in(given: dict[str, Tensor], current: PackedMatrix) -> PackedMatrix:
    """The matrix that a module's `entries` hold. It must have the format and the shape of `current`."""
    value, format = given["weight"], current.format
    if isinstance(value, PackedBytes | PackedWeight):
        known = (value.weight if isinstance(value, PackedBytes) else value).matrix
        name, data, cols, scales = known.format.name, known.packed(), known.cols, known.scales
    else:
        data, cols = _whole_bytes(value), current.cols
        scales = {key: given[key].float() for key in current.scales if key in given}
        if FORMAT_KEY in given:
            name = bytes(_whole_bytes(given[FORMAT_KEY]).flatten().tolist()).decode(errors="replace")
        else:
            name = _only_possible_format(data, current)
    if name != format.name:
        raise ValueError(f"it is in the format {name}, and the module is {format}")
    if cols != current.cols or data.shape != format.shape(current.rows, cols):
        raise ValueError(f"its shape does not fit a {format} matrix of {current.rows} by {current.cols}")
    for key, scale in current.scales.items():
        if key not in scales or scales[key].shape != scale.shape:
            raise ValueError(f"its {key} is missing or misshapen")
    if isinstance(value, PackedBytes | PackedWeight):
        return known
    with torch.inference_mode(False):
        return PackedMatrix(format, cols, data.clone(), {key: scale.clone() for key, scale in scales.items()})


def _only_possible_format(data: Tensor, current: PackedMatrix) -> str:
    names = [name for name, each in FORMATS.items() if each.shape(current.rows, current.cols) == data.shape]
    if len(names) > 1 and (current.data.is_meta or not torch.equal(data.to(current.device), current.packed())):
        raise ValueError(
            f"its bytes come without their {FORMAT_KEY}, and could be {' or '.join(names)}. Open a checkpoint with "
            "load_low_bit; or, if the formats are this model's, load `model.state_dict() | state`"
        )
    return names[0] if len(names) == 1 else current.format.name
