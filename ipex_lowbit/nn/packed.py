"""What every module with a packed weight has in addition to its stock class."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .casts import Conversion
from .matrix import HasMatrix, PackedMatrix
from .state import ENTRY_NAMES, entries, holds_bytes, matrix_in
from .weight import PackedWeight, refuse_torchscript


def packed_weight(module: nn.Module) -> PackedWeight | None:
    """A cpu_embedding holds its weight as a buffer while its model is on a device."""
    weight = module._parameters.get("weight", module._buffers.get("weight"))
    return weight if type(weight) is PackedWeight else None


def packed_weights(model: nn.Module, remove_duplicate: bool = True) -> Iterator[tuple[str, PackedWeight]]:
    """By the name of the module."""
    for name, module in model.named_modules(remove_duplicate=remove_duplicate):
        if (weight := packed_weight(module)) is not None:
            yield name, weight


class PackedModule(HasMatrix, nn.Module):
    """Other code may put floats in the weight's place at any time. The module then behaves as its stock class."""

    weight: Any
    bias: Any
    stock_class: type[nn.Module]

    @property
    def matrix(self) -> PackedMatrix:
        return self.weight.matrix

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

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        _, missing, _, errors = rest
        if (weight := packed_weight(self)) is None:
            return super()._load_from_state_dict(state, prefix, metadata, *rest)
        given = {name: state[prefix + name] for name in ENTRY_NAMES if prefix + name in state}
        others = {key: value for key, value in state.items() if key.removeprefix(prefix) not in ENTRY_NAMES}
        super()._load_from_state_dict(others, prefix, metadata, *rest)
        if "weight" in given:
            missing[:] = [key for key in missing if key != f"{prefix}weight"]
            try:
                self._load_weight(weight, given, metadata.get("assign_to_params_buffers", False))
            except ValueError as error:
                errors.append(f"Cannot load {prefix}weight: {error}.")

    def _load_weight(self, weight: PackedWeight, given: dict[str, Tensor], assign: bool) -> None:
        value = given["weight"]
        if not isinstance(value, Tensor):
            raise ValueError(f"it is a {type(value).__name__}, not a tensor")
        if holds_bytes(given, weight.matrix):
            value = PackedWeight.of(matrix_in(given, weight.matrix), weight.dtype, weight.transposed)
        elif value.shape != weight.shape:
            raise ValueError(f"it has shape {tuple(value.shape)}, and the module needs {tuple(weight.shape)}")
        if not assign:
            weight.data = value.to(weight.device, weight.dtype, copy=True)
        elif weight.is_meta or value.is_meta:
            self.weight = nn.Parameter(value, requires_grad=False)
        else:
            weight.data = value

    def __reduce_ex__(self, protocol: Any) -> Any:
        from .convert import empty_module  # It builds the classes that derive from this one.

        return empty_module, (self.stock_class,), self.__getstate__()

    def __prepare_scriptable__(self) -> nn.Module:
        if packed_weight(self) is not None:
            refuse_torchscript()
        return self

    def extra_repr(self) -> str:
        stock = super().extra_repr()
        return stock if packed_weight(self) is None else f"{stock}, format={self.format_name}"


def _as_bytes(model: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, module in model.named_modules(remove_duplicate=False) if not prefix else ():
        start = f"{name}." if name else ""
        weight = state.get(f"{start}weight")
        if isinstance(module, PackedModule) and type(weight) is PackedWeight and not isinstance(weight, nn.Parameter):
            state.update({start + key: tensor for key, tensor in entries(weight).items()})


def set_bytes_in_state_dict(model: nn.Module, wanted: bool) -> None:
    """Has this model's own state dict hold packed weights as bytes.

    That of a part of it, or of a model around it, holds them as they are. Those are written by savers that know of no
    format, and that get the values.
    """
    for key in [key for key, hook in model._state_dict_hooks.items() if hook is _as_bytes]:
        del model._state_dict_hooks[key]
    if wanted:
        model.register_state_dict_post_hook(_as_bytes)


def plain_call(weight: Any, x: Any) -> bool:
    """Whether a module may go straight to the back end. Tracers get the stock forward, and see the weight's values."""
    if type(weight) is not PackedWeight or torch.compiler.is_compiling():
        return False
    if torch.jit.is_tracing():
        refuse_torchscript()
    return isinstance(x, Tensor)
