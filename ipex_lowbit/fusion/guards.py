"""Notices when modules are no longer what a plan was made from. The checks may run for every layer and token."""

import copy
from operator import is_
from typing import Any

from torch import Tensor, UntypedStorage, nn

from .. import transformers_internals as internals
from ..backends.xpu import serves
from ..errors import Unsupported
from ..introspection import stock_class
from ..nn.bound import Bound
from ..nn.shards import has_shard_forward
from ..nn.weight import PackedWeight
from ..spec.probes import identify_activation, identify_norm
from ..torch_internals import GLOBAL_HOOKS
from .snapshot import Snapshot
from .stock_code import KnownCode

ENGINE_SLOT = "_low_bit_engine"  # The attribute in which a model keeps its plan as a whole.
_DROPOUT_SETTINGS = ("p", "dropout", "attention_dropout", "activation_dropout", "drop_prob", "jitter_noise")
_MEMORY = "rope_deltas"  # Qwen's vision models keep the offsets of their last prompt's positions here.
_NOT_SETTINGS = {*vars(nn.Module()), ENGINE_SLOT, "forward", "_old_forward", "_is_hf_initialized", "_is_quantized"}


def settings_of(module: nn.Module) -> list[str]:
    """The names of attributes such as `scaling`, `eps` and `layer_idx`. A linear's sizes follow from its weight."""
    if isinstance(module, nn.Linear):
        return []
    return [name for name, value in vars(module).items() if name not in _NOT_SETTINGS and not isinstance(value, Bound)]


def _has_address(tensor: Tensor) -> bool:
    """The native core keeps addresses, and so does a GPU's graph."""
    if serves(tensor.device):
        return not isinstance(tensor, PackedWeight)
    return tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter)


def _drops(module: nn.Module) -> bool:
    return any(isinstance(rate := vars(module).get(name), float) and rate > 0 for name in _DROPOUT_SETTINGS)


def _copy_of(values: Any) -> Any:
    if type(values) is list:
        return list(values)
    return {name: copy.copy(value) if type(value) in (list, dict) else value for name, value in values.items()}


def _is_known_function(part: nn.Module) -> bool:
    """Norms and activations are judged by what they compute, whoever wrote them."""
    for identify in (identify_norm, identify_activation):
        try:
            return bool(identify(part))
        except Unsupported:
            continue
    return False


class Guards:
    """Covers a root module and some of its `parts`, by default all.

    The root holds its guards, so they hold no reference to the root or to its attributes' dict.
    """

    def __init__(self, root: nn.Module, known_code: KnownCode, parts: dict[str, nn.Module] | None = None) -> None:
        self.parts = {name: part for name, part in root.named_modules() if name} if parts is None else parts
        modules = [root, *self.parts.values()]
        self.code = known_code.of(modules)
        self.tables = [table for each in modules for table in (each._modules, each._parameters, each._buffers) if table]
        self.table_sizes, self.children = list(map(len, self.tables)), root._modules
        self.tensors = [value for table in self.tables for value in table.values() if isinstance(value, Tensor)]

        entries: list[tuple[Any, str]] = [(table, name) for table in self.tables for name in table]
        entries += [
            (vars(part), name)
            for part in self.parts.values()
            for name in ("forward", *settings_of(part))
            if name != _MEMORY
        ]
        attributes: list[tuple[Any, str]] = [(part, "__class__") for part in self.parts.values()]
        attributes += [(each, "matrix") for each in self.tensors if isinstance(each, PackedWeight)]
        self.snapshot = Snapshot(entries, attributes)

        self.kind, self.own_names = type(root), settings_of(root)
        self.own_values = list(map(vars(root).get, self.own_names))
        configs = {id(each.config): each.config for each in modules if hasattr(vars(each).get("config"), "__dict__")}
        self.configs = list(map(vars, configs.values()))
        # These are edited in place: configs, and the lists and dicts in which PEFT notes an adapter's scale or merge.
        self.mutable = self.configs + [
            value for each in modules for name in settings_of(each) if type(value := vars(each)[name]) in (list, dict)
        ]
        self.mutable_copies = list(map(_copy_of, self.mutable))

        # The aliases stop an address from being reused while it is compared.
        self.addressed = [tensor for tensor in self.tensors if _has_address(tensor)]
        self.aliases = [each.data for each in self.addressed]
        self.addresses, self.strides = list(map(Tensor.data_ptr, self.aliases)), list(map(Tensor.stride, self.aliases))
        self.storages = [each.untyped_storage() for each in self.aliases if each.is_cpu]
        self.storage_addresses = list(map(UntypedStorage.data_ptr, self.storages))
        self.hooks = GLOBAL_HOOKS + [
            table for part in self.parts.values() for table in (part._forward_hooks, part._forward_pre_hooks)
        ]
        self.root_drops, self.dropping_parts = _drops(root), list(filter(_drops, self.parts.values()))

    def memory_in_place(self) -> bool:
        """`share_memory_` frees a storage's memory whoever holds it, and another thread may call it at any time."""
        return list(map(UntypedStorage.data_ptr, self.storages)) == self.storage_addresses

    def unchanged(self, root: nn.Module) -> bool:
        try:
            return (
                self.snapshot.unchanged()
                and self.code.snapshot.unchanged()
                and type(root) is self.kind
                and root._modules is self.children
                and list(map(len, self.tables)) == self.table_sizes
                and all(map(is_, map(root.__dict__.get, self.own_names), self.own_values))
                and self.mutable == self.mutable_copies
                and list(map(Tensor.data_ptr, self.addressed)) == self.addresses
                and list(map(Tensor.stride, self.addressed)) == self.strides
            )
        except (RuntimeError, ValueError):  # A config holds an array that was replaced.
            return False

    def replaced_code(self, parts: dict[str, nn.Module] | None = None) -> str | None:
        """Names foreign code in the root or its parts, which the fused path would skip."""
        if patch := self.code.patches.get(self.kind):
            return f"{patch} is patched"
        for name, part in (self.parts if parts is None else parts).items():
            if "forward" in vars(part) and not (internals.only_aligns_devices(part) or has_shard_forward(part)):
                return f"the forward of its {name} is replaced or offloaded"
            attention = vars(getattr(part, "config", part)).get(internals.ATTENTION_SETTING)
            if attention not in (None, "eager", "sdpa"):
                return f"the attention implementation is {attention}"
            if (patch := self.code.patches.get(stock_class(part))) and not _is_known_function(part):
                return f"{patch} is patched"
        return None

    def hooked(self, own_hook: object = None) -> str | None:
        """Names a hook other than `own_hook`, which the fused path would skip."""
        if not any(self.hooks):
            return None
        if any(GLOBAL_HOOKS):
            return "a global module hook is registered"
        for name, part in self.parts.items():
            if (part._forward_pre_hooks or part._forward_hooks) and has_foreign_hook(part, own_hook):
                return f"its {name} has a hook"
        return next((f"{name.replace('_', ' ')} are requested" for name in internals.captured_inner_outputs()), None)

    def drops_out(self, root: nn.Module) -> bool:
        return (self.root_drops and root.training) or any(part.training for part in self.dropping_parts)


def has_foreign_hook(module: nn.Module, own_hook: object = None) -> bool:
    before, after = module._forward_pre_hooks, module._forward_hooks
    return any(hook is not own_hook for hook in before.values()) or not all(
        map(internals.is_capturing_hook, after.values())
    )
