"""The hook that gives a decoder's or an encoder's fused layers an implicit mask."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from .. import transformers_internals as internals
from ..errors import Unsupported
from ..models import encoders
from ..models.decoders import layer_windows, recurrent_layer_types
from ..nn.bound import Bound
from ..torch_internals import GLOBAL_HOOKS, is_functorch_active, is_jit_tracing
from .layer import fused_forward
from .masks import ImplicitMask
from .signature import Signature


def _mask_is_private(model: Any, layers: list[nn.Module]) -> bool:
    """Whether only stock code and fused layers will see the mask."""
    is_watched = len(model._forward_pre_hooks) > 1 or model._forward_hooks_with_kwargs or "forward" in vars(model)
    if any(GLOBAL_HOOKS) or (is_watched and not encoders.is_encoder(model)):
        return False
    for layer in layers:
        is_wrapped = "_old_forward" in vars(layer) or layer._forward_pre_hooks_with_kwargs
        if is_wrapped or layer._forward_hooks_with_kwargs or not fused_forward(layer):
            return False
        if not type(layer).__module__.startswith("transformers."):  # Other code may add rules of its own to no mask.
            return False
    first = fused_forward(layers[0]) if layers else None
    if first is None or not internals.has_stock_masks(model.config):
        return False
    return not first.shared.known_code.of([model]).patches


def _packs_sequences(arguments: dict[str, Any]) -> bool:
    """With no mask and no cache, transformers takes a jump in the positions for the start of another sequence."""
    positions = arguments.get("position_ids")
    is_bare = arguments.get("attention_mask") is None and arguments.get("cache") is None
    return is_bare and positions is not None and bool((positions.diff() != 1).any())


def _decoder_masks(decoder: Any, x: Tensor, mask: Tensor | None) -> tuple[ImplicitMask, Any]:
    implicit = ImplicitMask(decoder.config, dict(layer_windows(decoder)), mask, len(x))
    if not (kinds := recurrent_layer_types(decoder)):
        return implicit, implicit.placeholder()
    own = internals.stock_recurrent_mask(decoder.config, x, mask)
    return implicit, {"full_attention": implicit.placeholder(), **dict.fromkeys(kinds, own)}


def _encoder_masks(encoder: Any, x: Tensor, mask: Tensor | None) -> tuple[ImplicitMask, Any]:
    """A row ends after its last token that matters. Its first always does, since poolers read it."""
    ends = [x.shape[1]] * len(x)
    if mask is not None and x.shape[1]:
        read = mask.bool() if x.is_floating_point() else mask.bool() | encoders.columns_read(encoder, x).to(mask.device)
        ends = torch.arange(1, x.shape[1] + 1, device=mask.device).where(read, 1).amax(1).tolist()
    windows = dict(encoders.encoder_windows(encoder))
    implicit = ImplicitMask(encoder.config, windows, mask, len(x), encoders.is_causal(encoder), ends)
    return implicit, implicit.placeholder()


def use_implicit_mask(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook. Any call that it does not understand keeps its stock mask."""
    if torch.compiler.is_compiling() or is_jit_tracing():
        return None
    signature = Signature(model) if args else None
    arguments = signature.by_name(args, kwargs) if signature else kwargs
    if arguments.get("is_causal") is not None or arguments.get("past_key_values") is not None:
        return None
    ids, mask, cache = map(arguments.get, ("input_ids", "attention_mask", "cache"))
    x = arguments.get("inputs_embeds") if ids is None else ids
    if not isinstance(x, Tensor) or x.ndim != 2 + (ids is None) or x.is_meta or is_functorch_active():
        return None
    is_encoder = encoders.is_encoder(model)
    if cache is not None and (is_encoder or not isinstance(cache, internals.DynamicCache)):
        return None
    columns = x.shape[1] + (0 if cache is None else int(cache.get_seq_length()))
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (len(x), columns)):
        return None
    try:
        implicit, masks = (_encoder_masks if is_encoder else _decoder_masks)(model, x, mask)
    except Unsupported:
        return None
    if not _mask_is_private(model, list(implicit.windows)) or _packs_sequences(arguments):
        return None
    return (
        signature.replaced(args, kwargs, "attention_mask", masks)
        if signature
        else (args, kwargs | {"attention_mask": masks})
    )


def encoder_forward(encoder: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """An encoder gets this in place of the hook, since sentence-transformers calls `forward` and so runs no hook."""
    args, kwargs = use_implicit_mask(encoder, args, kwargs) or (args, kwargs)
    return type(encoder).forward(encoder, *args, **kwargs)


class EncoderForward(Bound):
    """Shows the stock signature, by which `Trainer` chooses what to pass, and the code that `torch.export` asks for."""

    __slots__ = ()

    @property
    def __code__(self) -> Any:
        return self._kind.forward.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._kind.forward.__get__(self.module))
