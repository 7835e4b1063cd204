"""Takes over the layers of the cache that a call brings, in place, so that the caller keeps its object."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import Unsupported
from ..introspection import is_patched
from ..state.codecs import Codec
from ..transformers_internals import Cache, DynamicLayer, DynamicSlidingWindowLayer, EncoderDecoderCache
from .layer import Geometry, KVLayer

STOCK_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


@functools.lru_cache(8)
def _is_patched(update: Callable[..., Any]) -> bool:
    return is_patched(update, Cache.__module__)


def _successor(stock: Any, codec: Codec | None) -> KVLayer:
    layer = KVLayer(codec, getattr(stock, "sliding_window", None))
    layer.record_past = getattr(stock, "record_past", False)
    return layer


def half_of(cache: Any, is_cross: bool) -> Any:
    """The cache that holds the keys of self attention, or those of cross attention."""
    if type(cache) is not EncoderDecoderCache:
        return cache
    return cache.cross_attention_cache if is_cross else cache.self_attention_cache


def replace_empty_layer(cache: Any, index: Any, codec: Codec | None) -> None:
    layers = getattr(cache, "layers", [])
    if index < len(layers) and type(layers[index]) in STOCK_LAYERS and not layers[index].get_seq_length():
        layers[index] = _successor(layers[index], codec)


def adopt(
    cache: Cache,
    index: int,
    geometry: Geometry,
    dtype: torch.dtype,
    codec: Codec,
    find_outliers: Callable[[], Tensor | None],
) -> KVLayer:
    """Returns layer `index` as a `KVLayer` ready for keys of `geometry`. A stock layer is converted to `codec`."""
    if getattr(type(cache), "update", None) is not Cache.update or getattr(cache, "offloading", False):
        raise Unsupported(f"the cache is an offloaded or custom one ({type(cache).__name__})")
    layers = cache.layers
    if index >= len(layers) and cache.layer_class_to_replicate is None:
        raise ValueError(f"The cache has only {len(layers)} layers: it belongs to another model.")
    while len(layers) <= index:
        layers.append(cache.layer_class_to_replicate())
    old = layers[index]
    if type(old) is KVLayer:
        if old.codec is None and not codec.quantized:
            old.codec = codec
        old.prepare(geometry, dtype, find_outliers)
        return old
    if type(old) not in STOCK_LAYERS:
        raise Unsupported(f"the cache is not dynamic: it has a {type(old).__name__}")
    if _is_patched(Cache.update) or _is_patched(type(old).update):
        raise Unsupported("the cache's update method is patched")
    if torch.is_grad_enabled() and old.is_initialized and (old.keys.requires_grad or old.values.requires_grad):
        raise Unsupported("gradients are required")  # As in prefix tuning.

    layer = _successor(old, codec)
    if old.get_seq_length():
        batch, heads, _, head_dim = old.keys.shape
        layer.prepare(
            (batch, heads, head_dim, old.keys.device),
            dtype,
            find_outliers if geometry[1:3] == (heads, head_dim) else lambda: None,
        )
        rows = [codec.encode(old.keys.detach(), layer.outliers), codec.encode(old.values.detach())]
        layer.hold(rows, old.get_seq_length() - old.keys.shape[2])
    layer.prepare(geometry, dtype, find_outliers)
    layers[index] = layer
    return layer
