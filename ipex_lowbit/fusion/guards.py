"""Notices when a layer is no longer what its fused block was planned from. It may run for every layer and token."""

import copy
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from .. import transformers_internals as internals
from ..backends.call import FloatTensor
from ..errors import Unsupported
from ..introspection import stock_class
from ..nn.weight import PackedWeight
from ..spec.probes import identify_activation, identify_norm
from .snapshot import Snapshot
from .stock_code import KnownCode

GLOBAL_HOOKS: list[Any] = [
    torch.nn.modules.module._global_forward_hooks,
    torch.nn.modules.module._global_forward_pre_hooks,
]
_DROPOUT_SETTINGS = ("p", "dropout", "attention_dropout", "drop_prob")
_NOT_SETTINGS = {*vars(nn.Module()), "forward", "_apply", "_old_forward", "_is_hf_initialized", "_is_quantized"}


def _settings(module: nn.Module) -> list[str]:
    """Such as `scaling`, `eps` and `layer_idx`. A linear's sizes follow from its weight."""
    return [] if isinstance(module, nn.Linear) else [name for name in vars(module) if name not in _NOT_SETTINGS]


def _has_address(tensor: Tensor) -> bool:
    return tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter)


def _drops(module: nn.Module) -> bool:
    return any(isinstance(rate := vars(module).get(name), float) and rate > 0 for name in _DROPOUT_SETTINGS)


def _passes_a_probe(part: nn.Module) -> bool:
    for identify in (identify_norm, identify_activation):
        try:
            return bool(identify(part))
        except Unsupported:
            continue
    return False


class Guards:
    """It holds no reference to the layer or its attributes, which hold it."""

    def __init__(self, layer: nn.Module, known_code: KnownCode) -> None:
        self.parts = {name: part for name, part in layer.named_modules() if name}
        modules = [layer, *self.parts.values()]
        self.code = known_code.of(modules)
        members = [table for each in modules for table in (each._modules, each._parameters, each._buffers) if table]
        self.tensors = [value for table in members for value in table.values() if isinstance(value, Tensor)]

        entries: list[tuple[Any, str]] = [(table, name) for table in members for name in table]
        entries += [(vars(part), name) for part in self.parts.values() for name in ("forward", *_settings(part))]
        attributes: list[tuple[Any, str]] = [(part, "__class__") for part in self.parts.values()]
        attributes += [(each, "matrix") for each in self.tensors if type(each) is PackedWeight]
        self.snapshot = Snapshot(entries, attributes)

        self.kind, self.own_names = type(layer), _settings(layer)
        self.own_values = list(map(vars(layer).get, self.own_names))
        configs = {id(each.config): each.config for each in modules if hasattr(vars(each).get("config"), "__dict__")}
        self.configs = list(map(vars, configs.values()))
        self.config_copies = [
            {name: copy.copy(value) if type(value) in (list, dict) else value for name, value in each.items()}
            for each in self.configs
        ]

        # Only native code keeps addresses. The aliases stop an address from being reused while it is compared.
        self.addressed = [tensor for tensor in self.tensors if _has_address(tensor)]
        self.aliases, self.strides = [each.data for each in self.addressed], list(map(Tensor.stride, self.addressed))
        self.floats = [
            FloatTensor(table, name, tensor, tensor.data_ptr() if _has_address(tensor) else 0)
            for table in members
            for name, tensor in table.items()
            if isinstance(tensor, Tensor) and type(tensor) is not PackedWeight
        ]
        self.hooks = GLOBAL_HOOKS + [
            table for part in self.parts.values() for table in (part._forward_hooks, part._forward_pre_hooks)
        ]
        self.layer_drops, self.dropping_parts = _drops(layer), list(filter(_drops, self.parts.values()))

    def unchanged(self, layer: nn.Module) -> bool:
        try:
            return (
                self.snapshot.unchanged()
                and self.code.snapshot.unchanged()
                and type(layer) is self.kind
                and all(map(is_, map(layer.__dict__.get, self.own_names), self.own_values))
                and self.configs == self.config_copies
                and all(map(FloatTensor.is_in_place, self.floats))
                and list(map(Tensor.stride, self.addressed)) == self.strides
            )
        except (RuntimeError, ValueError):  # A config holds an array that was replaced.
            return False

    def replaced_forward(self) -> str | None:
        """What the fused block would skip for as long as the layer stays as it is."""
        if patch := self.code.patches.get(self.kind):
            return f"{patch} is patched"
        for name, part in self.parts.items():
            if "forward" in vars(part) and not internals.only_aligns_devices(part):
                return f"the forward of its {name} is replaced or offloaded"
            attention = vars(getattr(part, "config", part)).get(internals.ATTENTION_SETTING)
            if attention not in (None, "eager", "sdpa"):
                return f"the attention implementation is {attention}"
            # Norms and activations are judged by what they compute, whoever wrote them.
            if (patch := self.code.patches.get(stock_class(part))) and not _passes_a_probe(part):
                return f"{patch} is patched"
        return None

    def hooked(self) -> str | None:
        """What the fused block would skip in this call."""
        if not any(self.hooks):
            return None
        if any(GLOBAL_HOOKS):
            return "a global module hook is registered"
        for name, part in self.parts.items():
            if part._forward_pre_hooks or not all(map(internals.is_capturing_hook, part._forward_hooks.values())):
                return f"its {name} has a hook"
        return "attentions are requested" if internals.captures_inner_outputs() else None

    def drops_out(self, layer: nn.Module) -> bool:
        return (self.layer_drops and layer.training) or any(part.training for part in self.dropping_parts)
