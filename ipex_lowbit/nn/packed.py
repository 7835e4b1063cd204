"""The base class that adds packed weights to a stock module class."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formats.matrix import HasMatrix, PackedMatrix
from ..introspection import is_patched
from ..torch_internals import builtin_linear
from ..transformers_internals import Conv1D
from .casts import Conversion
from .savers import saver_needs_values
from .state import ENTRY_NAMES, holds_bytes, matrix_from_entries, state_entries
from .weight import PackedWeight

_PACKED_CLASSES: dict[type, type] = {}  # This maps each stock class to its packed class.


def packed_weight(module: nn.Module) -> PackedWeight | None:
    """Returns the module's packed weight, or None. A cpu_embedding holds it as a buffer while the model is on a GPU."""
    weight = module._parameters.get("weight", module._buffers.get("weight"))
    return weight if type(weight) is PackedWeight else None


def matrix_shape(module: Any) -> tuple[int, int]:
    """Returns (outputs, inputs). GPT-2's Conv1D holds its weight the other way round."""
    rows, cols = module.weight.shape
    return (cols, rows) if isinstance(module, Conv1D) else (rows, cols)


def packed_weights(model: nn.Module, remove_duplicate: bool = True) -> Iterator[tuple[str, PackedWeight]]:
    """Yields each packed weight with the name of its module."""
    for name, module in model.named_modules(remove_duplicate=remove_duplicate):
        if (weight := packed_weight(module)) is not None:
            yield name, weight


class PackedModule(HasMatrix, nn.Module):
    """Adds a packed weight to a stock class. If other code replaces it with floats, the module behaves as stock."""

    weight: Any
    bias: Any
    stock_class: type[nn.Module]
    _stock_forward: Any = None

    @property
    def matrix(self) -> PackedMatrix:
        return self.weight.matrix

    def __init_subclass__(cls) -> None:
        own = vars(cls).get("stock_class")
        if own:
            _PACKED_CLASSES.setdefault(own, cls)
        if own and not is_patched(own.forward, own.__module__):
            cls._stock_forward = staticmethod(own.forward)

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        if type(value) is PackedWeight and torch.jit.is_tracing():
            _refuse_torchscript()
        return value

    def _may_skip_stock_forward(self, weight: Any, x: Any) -> bool:
        """Returns whether the module may call the back end directly.

        Tracers and patched code get the stock forward instead, in which the weight reads as its values.
        """
        if type(weight) is not PackedWeight or torch.compiler.is_compiling() or not isinstance(x, Tensor):
            return False
        return self.stock_class.forward is self._stock_forward and F.linear is builtin_linear

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        weight = self._parameters.get("weight")
        if type(weight) is not PackedWeight:
            return super()._apply(fn, recurse)
        # torch would swap the weight for another object, which fails while anything else refers to it.
        with torch.no_grad():
            converted = fn(weight)
        if type(converted) is PackedWeight and converted.is_meta == weight.is_meta:
            weight.data = converted
        else:
            self._parameters["weight"] = nn.Parameter(converted, requires_grad=False)
        rest, others = nn.Module(), {name: each for name, each in self._parameters.items() if name != "weight"}
        vars(rest).update(_parameters=others, _buffers=self._buffers, _modules=self._modules)
        self._parameters.update(rest._apply(fn, recurse)._parameters)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and (weight := packed_weight(self)) is not None and not saver_needs_values():
            destination.update({prefix + name: tensor for name, tensor in state_entries(weight).items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        _, missing, _, errors = rest
        given = {name: state[prefix + name] for name in ENTRY_NAMES if prefix + name in state}
        others = {key: value for key, value in state.items() if key.removeprefix(prefix) not in ENTRY_NAMES}
        super()._load_from_state_dict(others, prefix, metadata, *rest)
        if "weight" in given:
            missing[:] = [key for key in missing if key != f"{prefix}weight"]
            try:
                self._load_weight(given, metadata.get("assign_to_params_buffers", False))
            except ValueError as error:
                errors.append(f"Cannot load {prefix}weight: {error}.")

    def _load_weight(self, given: dict[str, Tensor], assign: bool) -> None:
        value, weight = given["weight"], self.weight
        is_packed = type(weight) is PackedWeight
        if not isinstance(value, Tensor):
            raise ValueError(f"it is a {type(value).__name__}, not a tensor")
        if holds_bytes(given, weight):
            matrix = matrix_from_entries(given, matrix_shape(self), weight.matrix if is_packed else None)
            value = PackedWeight.of(matrix, weight.dtype, isinstance(self, Conv1D))
        elif value.shape != weight.shape:
            raise ValueError(f"it has shape {tuple(value.shape)}, and the module needs {tuple(weight.shape)}")
        if assign and (weight.is_meta or value.is_meta or not is_packed):
            self.weight = nn.Parameter(value, requires_grad=weight.requires_grad)
        elif is_packed:
            weight.data = value if assign else value.to(weight.device, weight.dtype, copy=True)
        else:
            weight.data.copy_(value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _empty_module, (self.stock_class,), self.__getstate__()

    def __prepare_scriptable__(self) -> nn.Module:
        if packed_weight(self) is not None:
            _refuse_torchscript()
        return self

    def extra_repr(self) -> str:
        format = "" if packed_weight(self) is None else f"format={self.format_name}"
        return ", ".join(filter(None, (super().extra_repr(), format)))


def packed_class(stock: type) -> Any:
    """Returns the packed class for a stock class.

    A subclass of Linear or Embedding keeps its own forward. The weight then runs the matmul or lookup on its bytes.
    """
    return _PACKED_CLASSES.get(stock) or type(f"LowBit{stock.__name__}", (PackedModule, stock), {"stock_class": stock})


def _empty_module(stock: type) -> nn.Module:
    """Makes an empty module to unpickle into, since the class made for a subclass has no importable name."""
    return object.__new__(packed_class(stock))


def _refuse_torchscript() -> None:
    raise ValueError("TorchScript cannot hold packed weights. Trace or script ipex_lowbit.dequantize(model).")
