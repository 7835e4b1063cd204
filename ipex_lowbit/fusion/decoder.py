"""The hook that gives a decoder's fused layers an implicit mask."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import transformers_internals as internals
from ..errors import Unsupported
from ..models.decoders import layer_windows
from ..torch_internals import GLOBAL_HOOKS, is_functorch_active, is_jit_tracing
from .layer import fused_forward
from .masks import ImplicitMask


def _mask_is_private(decoder: Any, layers: list[nn.Module]) -> bool:
    """Whether only stock code and fused layers will see the mask."""
    if len(decoder._forward_pre_hooks) > 1 or decoder._forward_hooks_with_kwargs or any(GLOBAL_HOOKS):
        return False
    for layer in layers:
        is_wrapped = "_old_forward" in vars(layer) or layer._forward_pre_hooks_with_kwargs
        if is_wrapped or layer._forward_hooks_with_kwargs or not fused_forward(layer):
            return False
        if not type(layer).__module__.startswith("transformers."):  # Other code may add rules of its own to no mask.
            return False
    first = fused_forward(layers[0]) if layers else None
    if first is None or "forward" in vars(decoder) or not internals.has_stock_masks(decoder.config):
        return False
    return not first.shared.known_code.of([decoder]).patches


def _packs_sequences(arguments: dict[str, Any]) -> bool:
    """With no mask and no cache, transformers takes a jump in the positions for the start of another sequence."""
    positions = arguments.get("position_ids")
    is_bare = arguments.get("attention_mask") is None and arguments.get("cache") is None
    return is_bare and positions is not None and bool((positions.diff() != 1).any())


def use_implicit_mask(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook. Any call that it does not understand keeps its stock mask."""
    if torch.compiler.is_compiling() or is_jit_tracing() or len(args) > 1:
        return None
    if kwargs.get("is_causal") is not None or kwargs.get("past_key_values") is not None:
        return None
    given = (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds"))
    x, mask, cache = (
        next((each for each in given if each is not None), None),
        kwargs.get("attention_mask"),
        kwargs.get("cache"),
    )
    if not isinstance(x, Tensor) or x.ndim < 2 or x.is_meta or is_functorch_active():
        return None
    if cache is not None and not isinstance(cache, internals.DynamicCache):
        return None
    columns = x.shape[1] + (0 if cache is None else cache.get_seq_length())
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (len(x), columns)):
        return None
    try:
        windows = dict(layer_windows(decoder))
    except Unsupported:
        return None
    if not _mask_is_private(decoder, list(windows)) or _packs_sequences(kwargs):
        return None
    return args, kwargs | {"attention_mask": ImplicitMask(decoder.config, windows, mask, len(x)).placeholder()}
