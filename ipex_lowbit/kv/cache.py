"""Caches that a user can build and pass to `generate(cache=...)`."""

import functools
from typing import Any

import torch

from ..state.codecs import CODECS, get_codec
from ..transformers_internals import Cache, DynamicCache
from .adopt import half_of, replace_empty_layer
from .layer import KVLayer


def cache_bytes(cache: Cache) -> int:
    """The memory that a cache's keys, values and recurrent states take, for ours and for stock ones."""
    halves = dict.fromkeys(half_of(cache, is_cross) for is_cross in (False, True))
    return sum(_layer_bytes(layer) for half in halves for layer in half.layers)


def _layer_bytes(layer: Any) -> int:
    if isinstance(layer, KVLayer):
        return layer.nbytes
    tensors = [getattr(layer, name, None) for name in ("keys", "values")]
    tensors += [each for name in ("conv_states", "recurrent_states") for each in getattr(layer, name, {}).values()]
    return sum(each.nbytes for each in tensors if each is not None)


class LowBitCache(DynamicCache):
    """A cache in one of the `kv_cache` formats. With the model's `config`, sliding layers hold only their window."""

    def __init__(self, kv_cache: str | None = None, config: Any = None) -> None:
        super().__init__(config=config)
        codec = None if kv_cache is None else get_codec(kv_cache)
        if not self.layers:
            self.layer_class_to_replicate = functools.partial(KVLayer, codec)
        for index in range(len(self.layers)):
            replace_empty_layer(self, index, codec)

    @property
    def nbytes(self) -> int:
        return cache_bytes(self)


class DynamicNormalCache(LowBitCache):
    """An unquantized cache in `dtype`, or by default in the model's float cache format."""

    def __init__(self, config: Any = None, dtype: torch.dtype | None = None) -> None:
        names = {codec.dtype: name for name, codec in CODECS.items() if not codec.quantized}
        if dtype is not None and dtype not in names:
            raise ValueError(f"A float cache is one of {', '.join(map(str, names))}, not {dtype}.")
        super().__init__(None if dtype is None else names[dtype], config)


class DynamicInt8Cache(LowBitCache):
    def __init__(self, config: Any = None) -> None:
        super().__init__("sym_int8", config)


class DynamicFp8Cache(LowBitCache):
    def __init__(self, config: Any = None) -> None:
        super().__init__("fp8_e4m3", config)


class DynamicInt4Cache(LowBitCache):
    def __init__(self, config: Any = None) -> None:
        super().__init__("sym_int4", config)
