"""Turns stock modules into packed ones and back, in place, so that hooks and references to them stay valid."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ..introspection import stock_class
from ..transformers_internals import has_interface_forward, is_experts
from .embedding import LowBitEmbedding
from .experts import PackedExperts
from .linear import LowBitConv1D, LowBitLinear
from .packed import PackedModule, packed_class
from .shards import has_shard_forward
from .slots import Slot, slots_of
from .subclasses import only_multiplies
from .weight import PackedWeight

_PLAIN_CLASSES = tuple(each.stock_class for each in (LowBitLinear, LowBitEmbedding, LowBitConv1D))


def why_not_packable(slot: Slot) -> str | None:
    """Returns the reason why a slot's weight cannot be packed, or None if it can."""
    if slot.packed is not None:
        return None
    module, kind = slot.module, stock_class(slot.module)
    weight = module._parameters.get(slot.leaf)
    if weight is None or getattr(module, "max_norm", None) is not None:
        return "its weight is computed or renormalised on the fly"
    if "forward" in vars(module) and "_old_forward" not in vars(module) and not has_shard_forward(module):
        return "its forward is replaced"
    if weight.ndim != (3 if slot.is_stack else 2) or not weight.numel():
        return "its weight is empty or no matrix"
    if slot.is_stack:
        if type(weight) is not nn.Parameter:
            return f"its weight is a {type(weight).__name__}"
        return None if has_interface_forward(kind) else f"{kind.__name__} has a forward of its own"
    if kind not in _PLAIN_CLASSES and not only_multiplies(module, kind, slot.layout[:2]):
        return f"{kind.__name__} does more with its weight than a plain Linear or Embedding"
    return None


def _set_class(module: Any, kind: type[nn.Module]) -> None:
    module.__class__ = kind
    if "_old_forward" in vars(module):  # accelerate's hook holds the forward of the old class.
        module._old_forward = kind.forward.__get__(module)


def match_class(module: nn.Module) -> None:
    """Switches a module to its packed or stock class, whichever fits its current weights."""
    if slots := slots_of(module):
        kind = stock_class(module)
        if any(slot.packed is not None for slot in slots):
            kind = packed_class(kind, PackedExperts if is_experts(module) else PackedModule)
        if kind is not type(module):
            _set_class(module, kind)


def install(slots: Iterable[Slot], weight: PackedWeight) -> None:
    """Puts one packed weight in slots that share a weight, and makes their modules packed ones."""
    parameter = nn.Parameter(weight, requires_grad=False)
    for module, leaf in slots:
        module._parameters[leaf] = parameter
        match_class(module)
