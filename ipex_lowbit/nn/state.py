"""Writes a packed weight to a state dict, as its bytes and the name of their format, and reads it back."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..formats import FORMATS
from ..formats.matrix import SCALE_DTYPES, PackedMatrix, scale_shapes
from ..torch_internals import TO_COPY, without_subclass_torch_function
from .readonly import ReadOnly, aten
from .slots import Layout, Slot
from .weight import PackedWeight

FORMAT_KEY = "weight_format"
_QUERY_OPS = (aten.is_pinned.default, aten.equal.default, aten.allclose.default, aten.eq.Tensor, aten.ne.Tensor)
# This byte follows a format's name. Sums and casts that would spoil the weight change it too, and so are detected.
_NAME_TERMINATOR = b"\xff"
_CASTS = (Tensor.to, Tensor.type, Tensor.type_as, Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.double)


class PackedBytes(ReadOnly):
    """A state dict entry that savers treat as plain bytes. Casting it to floats gives the weight that it encodes."""

    weight: Any

    @classmethod
    def of(cls, weight: PackedWeight) -> "PackedBytes":
        entry = cls(weight.matrix.shareable_bytes())
        entry.weight = weight.detach()
        return entry

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_subclass_torch_function():
            if func in _CASTS and isinstance(args[0], cls):
                probe = func(args[0].wrapped.new_empty(0), *args[1:], **kwargs)
                if isinstance(probe, Tensor) and probe.is_floating_point():
                    return args[0].weight.to(probe.device, probe.dtype)
            if func in (F.linear, F.embedding):  # `torch.func.functional_call` puts entries in the weights' place.
                args = [each.weight if isinstance(each, cls) else each for each in args]
            return func(*args, **kwargs)

    def try_copy(self, source: Tensor) -> bool:
        if not isinstance(source, PackedBytes):
            return super().try_copy(source)
        if source.weight.matrix.format is not self.weight.matrix.format or not self.weight.try_copy(source.weight):
            return False
        self.wrapped = self.weight.matrix.shareable_bytes()
        Tensor.data.__set__(self, ReadOnly(self.wrapped))  # type: ignore[attr-defined]
        return True

    @classmethod
    def dispatch_read(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in (aten.detach.default, aten.alias.default):
            return cls.of(args[0].weight)
        if func is aten.clone.default:
            return cls.of(copy.deepcopy(args[0].weight))
        if func is TO_COPY and kwargs.get("dtype") in (None, torch.uint8):
            return cls.of(args[0].weight.to(kwargs.get("device") or args[0].device))
        if func.is_view or func in _QUERY_OPS or func.overloadpacket.__name__.endswith("_like"):
            return super().dispatch_read(func, args, kwargs)
        raise ValueError(
            f"This entry of a state dict holds packed bytes, and {func.overloadpacket.__name__} would take them for "
            "the weight's values. Call its float(), or take the state dict of ipex_lowbit.dequantize(model)."
        )


def entry_keys(prefix: str, leaf: str) -> dict[str, str]:
    """Maps the names that a weight's entries have in this file to their keys in a state dict."""
    scales = {name: prefix + (name if leaf == "weight" else f"{leaf}_{name}") for name in SCALE_DTYPES}
    return {"weight": prefix + leaf, FORMAT_KEY: f"{prefix}{leaf}_format", **scales}


def state_entries(weight: PackedWeight) -> dict[str, Tensor]:
    """Returns a packed weight's state dict entries, under the names that `entry_keys` maps."""
    name = torch.tensor(list(weight.matrix.format.name.encode() + _NAME_TERMINATOR), dtype=torch.uint8, device="cpu")
    scales = {key: scale.clone() for key, scale in weight.matrix.scales.items()}
    return {"weight": PackedBytes.of(weight), FORMAT_KEY: name, **scales}


def _as_uint8(tensor: Tensor) -> Tensor:
    """Returns the tensor as uint8. It may have been cast along with a file's floats, if that kept every byte."""
    if tensor.dtype in (torch.uint8, torch.int8):
        return tensor.view(torch.uint8)
    if tensor.element_size() == 1 or not torch.equal(exact := tensor.to(torch.uint8), tensor):
        raise ValueError(f"its packed bytes were changed by arithmetic or by a cast to {tensor.dtype}")
    return exact


def holds_bytes(given: dict[str, Tensor], weight: Tensor) -> bool:
    """Returns whether a module's state dict entries are a packed form of `weight`, and not float values."""
    value = given["weight"]
    if isinstance(value, PackedWeight) or not value.is_floating_point():
        return True
    return FORMAT_KEY in given and value.shape != weight.shape


def matrix_from_entries(given: dict[str, Tensor], slot: Slot) -> PackedMatrix:
    """Returns the matrix in a weight's state dict entries. It must fit the slot, and have its format if it has one."""
    value, layout = given["weight"], slot.layout
    shape, current = (layout.rows, layout.cols), None if slot.packed is None else slot.packed.matrix
    if isinstance(value, PackedBytes | PackedWeight):
        source = value.weight if isinstance(value, PackedBytes) else value
        if source.stack != layout.stack:
            raise ValueError(f"it has shape {tuple(source.shape)}, and the module needs {tuple(slot.weight.shape)}")
        matrix = source.matrix
    else:
        matrix = _from_plain_tensors(given, layout, current)
    if current is not None and matrix.format is not current.format:
        raise ValueError(f"it is in the format {matrix.format}, and the module is {current.format}")
    if (matrix.rows, matrix.cols) != shape:
        raise ValueError(f"it is a matrix of {matrix.rows} by {matrix.cols}, and the module needs {shape}")
    return matrix


def _from_plain_tensors(given: dict[str, Tensor], layout: Layout, current: PackedMatrix | None) -> PackedMatrix:
    data, shape = _as_uint8(given["weight"]), (layout.rows, layout.cols)
    formats = [each for each in FORMATS.values() if each.shape(*shape) == data.shape]
    if FORMAT_KEY in given:
        name = bytes(_as_uint8(given[FORMAT_KEY]).flatten().tolist())
        formats = [each for each in formats if each.name.encode() + _NAME_TERMINATOR == name]
    elif current is not None and not current.data.is_meta and torch.equal(data.to(current.device), current.packed()):
        formats = [current.format]
    if not formats:
        raise ValueError(f"its bytes, of shape {tuple(data.shape)}, and its {FORMAT_KEY} are no matrix of {shape}")
    if len(formats) > 1:
        raise ValueError(
            f"its bytes come without their {FORMAT_KEY}, and could be {' or '.join(map(str, formats))}. Open a "
            "checkpoint with load_low_bit; or, if the formats are this model's, load `model.state_dict() | state`"
        )
    is_ordered = "input_order" in given or (current is not None and "input_order" in current.scales)
    shapes = scale_shapes(formats[0], layout.cols, layout.groups, is_ordered)
    for key, size in shapes.items():
        if key not in given or given[key].shape != size:
            raise ValueError(f"its {key} is missing or misshapen")
    with torch.inference_mode(False):
        scales = {key: given[key].to(SCALE_DTYPES[key], copy=True) for key in shapes}
        return PackedMatrix(formats[0], layout.cols, data.clone(), scales)
