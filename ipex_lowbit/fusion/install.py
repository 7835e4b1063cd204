"""Puts the fused forwards on a model's layers and the mask hook on their owners, and takes them off again."""

import contextlib
from collections.abc import Iterator

from torch import nn

from ..errors import Unsupported
from ..models import describe, is_described
from ..models.decoders import is_decoder, passes_masks_on
from ..models.encoders import is_encoder, reads_padding
from ..nn.bound import Bound, bound_function
from ..spec import Layer
from ..torch_internals import GLOBAL_HOOKS
from .guards import ENGINE_SLOT, Guards
from .guessing import may_be_layer
from .layer import FusedForward, SharedByLayers, forward_slot, fused_forward
from .mask_hook import EncoderForward, encoder_forward, use_implicit_mask
from .sharded_layer import ShardedForward
from .shards import layer_shard


def described_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((name, module) for name, module in model.named_modules() if is_described(module))


def guessed_description(layer: nn.Module, shared: SharedByLayers) -> Layer:
    """Raises `Unsupported` with the reason why a layer that nobody described stays stock."""
    if any(GLOBAL_HOOKS):  # The probes would run them.
        raise Unsupported("a global module hook is registered")
    return shared.verdicts.require(layer, Guards(layer, shared.known_code))[0]


def fusable_layers(module: nn.Module, shared: SharedByLayers, is_listed: bool = False) -> Iterator[nn.Module]:
    """The described layers, and the members of a ModuleList for which a description can be guessed."""
    if is_described(module) or fused_forward(module):
        yield module
        return
    if is_listed and may_be_layer(module):
        with contextlib.suppress(Unsupported):
            guessed_description(module, shared)
            yield module
            return
    for child in module.children():
        yield from fusable_layers(child, shared, isinstance(module, nn.ModuleList))


def has_fused_decoder(model: nn.Module) -> bool:
    """Whether any layer would write to a KV cache, once fused."""
    for layer in fusable_layers(model, shared := SharedByLayers()):
        with contextlib.suppress(Unsupported):
            description = describe(layer) if is_described(layer) else guessed_description(layer, shared)
            if any(each.op.layer_idx is not None for each in description.attentions):
                return True
    return False


def mark_bidirectional(layer: nn.Module) -> None:
    """mllama's vision and cross attention lack `is_causal`, which stock SDPA then takes as true."""
    with contextlib.suppress(Unsupported):
        outs = {each.op.out for each in describe(layer).attentions if not each.op.causal}
        for part in layer.children():
            if outs.intersection(part.children()) and not hasattr(part, "is_causal"):
                vars(part)["is_causal"] = False


def fuse(model: nn.Module, kv_cache: str | None, keep_float32: bool) -> None:
    shared = SharedByLayers()
    for layer in dict.fromkeys(fusable_layers(model, shared)):
        slot, earlier = forward_slot(layer), fused_forward(layer)
        current = vars(layer).get(slot)
        if not (current is None or earlier or getattr(current, "__func__", None) is type(layer).forward):
            continue  # Someone else's forward, which may compute something else.
        kind = ShardedForward if layer_shard(layer) else FusedForward
        forward = kind(kv_cache, keep_float32, earlier.shared if earlier else shared)
        if earlier:
            forward.fallbacks = earlier.fallbacks
        vars(layer).update({slot: Bound(forward, layer), "_apply": Bound(forward.apply, layer)})
        mark_bidirectional(layer)
    unskipped = {part for each in filter(reads_padding, model.modules()) for part in each.children()}
    for module in model.modules():
        if is_encoder(module) and module not in unskipped:
            vars(module).setdefault("forward", EncoderForward(encoder_forward, module))
        if (
            is_decoder(module)
            and passes_masks_on(module)
            and use_implicit_mask not in module._forward_pre_hooks.values()
        ):
            module.register_forward_pre_hook(use_implicit_mask, with_kwargs=True)


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if fused_forward(module):
            del vars(module)["_apply"]
        if fused_forward(module) or bound_function(module, forward_slot(module)) is encoder_forward:
            del vars(module)[slot := forward_slot(module)]
            if slot == "_old_forward":
                vars(module)[slot] = type(module).forward.__get__(module)
        vars(module).pop(ENGINE_SLOT, None)
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is use_implicit_mask]:
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
