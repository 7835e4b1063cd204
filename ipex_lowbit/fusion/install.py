"""Puts the fused forwards on a model's layers and the mask hook on its decoders, and takes them off again."""

import contextlib
from collections.abc import Iterator

from torch import nn

from ..errors import Unsupported
from ..models import describe, is_described
from ..models.decoders import is_decoder
from ..nn.bound import Bound
from .decoder import use_implicit_mask
from .guards import ENGINE_SLOT
from .layer import FusedForward, SharedByLayers, forward_slot, fused_forward


def described_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, module) for name, module in model.named_modules() if is_described(module))


def has_fused_decoder(model: nn.Module) -> bool:
    """Whether any layer would write to a KV cache, once fused."""
    for _, layer in described_layers(model):
        with contextlib.suppress(Unsupported):
            if any(each.op.layer_idx is not None for each in describe(layer).attentions):
                return True
    return False


def _mark_bidirectional(layer: nn.Module) -> None:
    """mllama's vision and cross attention lack `is_causal`, which stock SDPA then takes as true."""
    with contextlib.suppress(Unsupported):
        outs = {each.op.out for each in describe(layer).attentions if not each.op.causal}
        for part in layer.children():
            if outs.intersection(part.children()) and not hasattr(part, "is_causal"):
                vars(part)["is_causal"] = False


def fuse(model: nn.Module, kv_cache: str | None, keep_float32: bool) -> None:
    shared = SharedByLayers()
    for _, layer in described_layers(model):
        slot, earlier = forward_slot(layer), fused_forward(layer)
        current = vars(layer).get(slot)
        if not (current is None or earlier or getattr(current, "__func__", None) is type(layer).forward):
            continue  # Someone else's forward, which may compute something else.
        forward = FusedForward(kv_cache, keep_float32, earlier.shared if earlier else shared)
        if earlier:
            forward.fallbacks = earlier.fallbacks
        vars(layer).update({slot: Bound(forward, layer), "_apply": Bound(forward.apply, layer)})
        _mark_bidirectional(layer)
    for decoder in filter(is_decoder, model.modules()):
        if use_implicit_mask not in decoder._forward_pre_hooks.values():
            decoder.register_forward_pre_hook(use_implicit_mask, with_kwargs=True)


def unfuse(model: nn.Module) -> None:
    for _, layer in described_layers(model):
        if fused_forward(layer):
            del vars(layer)["_apply"], vars(layer)[slot := forward_slot(layer)]
            if slot == "_old_forward":
                vars(layer)[slot] = type(layer).forward.__get__(layer)
    for module in model.modules():
        vars(module).pop(ENGINE_SLOT, None)
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is use_implicit_mask]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
