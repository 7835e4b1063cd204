"""Notices when a layer is no longer what its fused block was planned from. It runs for every layer and token."""

from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from ..hf import internals

GLOBAL_HOOKS: list[Any] = [
    torch.nn.modules.module._global_forward_hooks,
    torch.nn.modules.module._global_forward_pre_hooks,
]
_DROPOUT_SETTINGS = ("p", "dropout", "attention_dropout", "drop_prob")


def _packed_on_device(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point() and value.device.type != "cpu"


class Watch:
    def __init__(self, layer: nn.Module) -> None:
        self.parts = {name: part for name, part in layer.named_modules() if name}
        modules = [layer, *self.parts.values()]
        slots: list[tuple[Any, str]] = [
            (table, name)
            for module in modules
            for table in (module._modules, module._parameters, module._buffers)
            for name in table
        ]
        # On a device packed weights are looked up at each call, and holding them here would outlast a repacking.
        slots = [(table, name) for table, name in slots if not _packed_on_device(table[name])]
        self.tensors = [table[name] for table, name in slots if isinstance(table[name], Tensor)]
        slots += [(vars(part), "forward") for part in self.parts.values()]
        # Settings such as `scaling`, `eps` and `layer_idx`.
        slots += [
            (vars(each), name) for each in modules for name, value in vars(each).items() if type(value) in (int, float)
        ]
        configs = {id(part.config): part.config for part in modules if hasattr(part, "config")}
        slots += [
            (vars(config), internals.ATTENTION_SETTING) for config in configs.values() if hasattr(config, "__dict__")
        ]
        self.tables, self.names = zip(*slots, strict=True)
        self.values = list(map(dict.get, self.tables, self.names))
        # Only native code keeps addresses. The aliases stop an address from being reused while it is compared.
        self.addressed = [tensor for tensor in self.tensors if tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter)]
        self.aliases = [tensor.detach() for tensor in self.addressed]
        self.layout = self._layout()
        self.hooks = GLOBAL_HOOKS + [
            table for part in self.parts.values() for table in (part._forward_hooks, part._forward_pre_hooks)
        ]
        self.has_dropout = any(
            isinstance(rate := vars(module).get(name), float) and rate > 0
            for module in modules
            for name in _DROPOUT_SETTINGS
        )

    def _layout(self) -> list[Any]:
        return [*map(Tensor.data_ptr, self.addressed), *map(Tensor.stride, self.addressed)]

    def unchanged(self) -> bool:
        return all(map(is_, map(dict.get, self.tables, self.names), self.values)) and self.layout == self._layout()

    def replaced_forward(self) -> str | None:
        """What the fused block would skip for as long as the layer stays as it is."""
        for name, part in self.parts.items():
            if "forward" in vars(part) and not internals.only_aligns_devices(part):
                return f"the forward of its {name} is replaced or offloaded"
            attention = vars(getattr(part, "config", part)).get(internals.ATTENTION_SETTING)
            if attention not in (None, "eager", "sdpa"):
                return f"the attention implementation is {attention}"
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
