"""The base classes that add packed weights to a stock module class."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formats.matrix import HasMatrix, PackedMatrix
from ..introspection import is_patched
from ..torch_internals import builtin_linear
from .casts import Conversion
from .savers import saver_needs_values
from .slots import Slot, slots_of
from .state import entry_keys, holds_bytes, matrix_from_entries, state_entries
from .weight import PackedWeight

_PACKED_CLASSES: dict[type, type] = {}  # This maps each stock class to its packed class.


class HoldsPacked(nn.Module):
    """Adds packed weights to a stock class. If other code replaces them with floats, the module behaves as stock."""

    stock_class: type[nn.Module]
    _stock_forward: Any = None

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

    def _has_stock_forward(self) -> bool:
        return self.stock_class.forward is self._stock_forward

    def _packed_weights(self) -> dict[str, PackedWeight]:
        return {slot.leaf: weight for slot in slots_of(self) if (weight := slot.packed) is not None}

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        packed = {name: each for name, each in self._packed_weights().items() if name in self._parameters}
        if not packed:
            return super()._apply(fn, recurse)
        # torch would swap a weight for another object, which fails while anything else refers to it.
        for name, weight in packed.items():
            with torch.no_grad():
                converted = fn(weight)
            if type(converted) is PackedWeight and converted.is_meta == weight.is_meta:
                weight.data = converted
            else:
                self._parameters[name] = nn.Parameter(converted, requires_grad=False)
        rest, others = nn.Module(), {name: each for name, each in self._parameters.items() if name not in packed}
        vars(rest).update(_parameters=others, _buffers=self._buffers, _modules=self._modules)
        self._parameters.update(rest._apply(fn, recurse)._parameters)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and (weights := self._packed_weights()) and not saver_needs_values():
            for leaf, weight in weights.items():
                keys = entry_keys(prefix, leaf)
                destination.update({keys[name]: tensor for name, tensor in state_entries(weight).items()})

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        _, missing, _, errors = rest
        entries = {slot: entry_keys(prefix, slot.leaf) for slot in slots_of(self)}
        own = {key for keys in entries.values() for key in keys.values()}
        super()._load_from_state_dict({key: state[key] for key in state if key not in own}, prefix, metadata, *rest)
        for slot, keys in entries.items():
            if "weight" in (given := {name: state[key] for name, key in keys.items() if key in state}):
                missing[:] = [key for key in missing if key != keys["weight"]]
                try:
                    _load_weight(slot, given, metadata.get("assign_to_params_buffers", False))
                except ValueError as error:
                    errors.append(f"Cannot load {keys['weight']}: {error}.")

    def __reduce_ex__(self, protocol: Any) -> Any:
        mixin = next(base for base in type(self).__mro__ if HoldsPacked in base.__bases__)
        return _empty_module, (self.stock_class, mixin), self.__getstate__()

    def __prepare_scriptable__(self) -> nn.Module:
        if self._packed_weights():
            _refuse_torchscript()
        return self

    def extra_repr(self) -> str:
        formats = "/".join(dict.fromkeys(weight.matrix.format.name for weight in self._packed_weights().values()))
        return ", ".join(filter(None, (super().extra_repr(), formats and f"format={formats}")))


class PackedModule(HasMatrix, HoldsPacked):
    """A linear or an embedding with a packed `weight`."""

    weight: Any
    bias: Any

    @property
    def matrix(self) -> PackedMatrix:
        return self.weight.matrix

    def _may_skip_stock_forward(self, weight: Any, x: Any) -> bool:
        """Returns whether the module may call the back end directly.

        Tracers and patched code get the stock forward instead, in which the weight reads as its values.
        """
        if type(weight) is not PackedWeight or torch.compiler.is_compiling() or not isinstance(x, Tensor):
            return False
        return self._has_stock_forward() and F.linear is builtin_linear


def _load_weight(slot: Slot, given: dict[str, Tensor], assign: bool) -> None:
    value, weight = given["weight"], slot.weight
    is_packed = type(weight) is PackedWeight
    if not isinstance(value, Tensor):
        raise ValueError(f"it is a {type(value).__name__}, not a tensor")
    if holds_bytes(given, weight):
        value = slot.layout.weight(matrix_from_entries(given, slot), weight.dtype)
    elif value.shape != weight.shape:
        raise ValueError(f"it has shape {tuple(value.shape)}, and the module needs {tuple(weight.shape)}")
    if assign and (weight.is_meta or value.is_meta or not is_packed):
        setattr(slot.module, slot.leaf, nn.Parameter(value, requires_grad=weight.requires_grad))
    elif is_packed:
        weight.data = value if assign else value.to(weight.device, weight.dtype, copy=True)
    else:
        weight.data.copy_(value)


def packed_class(stock: type, mixin: type[HoldsPacked]) -> Any:
    """Returns the packed class for a stock class.

    A subclass of Linear or Embedding keeps its own forward. The weight then runs the matmul or lookup on its bytes.
    """
    return _PACKED_CLASSES.get(stock) or type(f"LowBit{stock.__name__}", (mixin, stock), {"stock_class": stock})


def _empty_module(stock: type, mixin: type[HoldsPacked] = PackedModule) -> nn.Module:
    """Makes an empty module to unpickle into, since the class made for a subclass has no importable name."""
    return object.__new__(packed_class(stock, mixin))


def _refuse_torchscript() -> None:
    raise ValueError("TorchScript cannot hold packed weights. Trace or script ipex_lowbit.dequantize(model).")
