"""Decoding calls a layer in the same way for every token. On a small model, checking that afresh costs 5% of it."""

import sys
from typing import Any

import torch
from torch import Tensor

from ..call import LayerCall
from . import abi
from .block import NativeBlock

_UNUSED = (0,) * 10  # The mask, and the inputs of cross attention.


def _kind(tensor: Any) -> tuple[Any, ...] | None:
    """Tensors of one kind pass the same checks."""
    if type(tensor) is not Tensor or not tensor.is_cpu or not tensor.is_contiguous() or tensor.is_neg():
        return None
    return None if tensor.data_ptr() % 4 else (tensor.shape, tensor.dtype)


class Passed:
    """What the last layer of a `generate()` call saw and made, so that the next one need not look at it again."""

    output: Tensor | None = None
    output_kind: Any = None
    rotary: Any = None
    rotary_kind: Any = None


class Repeat:
    """A checked call on one unmasked token, for the tokens after it. It gives None for any call that differs."""

    def __init__(
        self, block: NativeBlock, call: LayerCall, arguments: dict[str, Any], index: int, window: int | None
    ) -> None:
        """`index` is the layer's in the cache. From `window` keys on, a call needs a mask."""
        cache = call.cache
        assert cache is not None and cache.codec is not None and call.rotary is not None
        self.function, self.struct, self.floats = block.function, block.struct, block.floats
        self.cache, self.causal, self.index, self.window = cache, call.causal, index, window or sys.maxsize
        self.whole_cache, self.causal_argument = arguments["cache"], arguments.get("is_causal")
        self.layers = self.whole_cache.layers
        self.kind, self.rotary_kind = _kind(call.x), tuple(map(_kind, call.rotary))
        self.batch, self.dtype = len(call.x), abi.DTYPES[call.x.dtype]
        rope_batch, _, rotary_dim = call.rotary[0].shape
        self.rope_dtype, self.rope_sizes = abi.DTYPES[call.rotary[0].dtype], (rotary_dim, rotary_dim * (rope_batch > 1))
        self.keys, self.values, self.wide = cache.key_rows, cache.value_rows, cache.wide
        self.buffers = [(rows.data_ptr(), rows.stride(2) * rows.element_size()) for rows in (self.keys, self.values)]
        self.format = abi.CACHE_NUMBERS[cache.codec.name]
        self.wide_fields = abi.NO_ARRAY if self.wide is None else (self.wide.data_ptr(), self.wide.shape[1])

    @staticmethod
    def serves(call: LayerCall) -> bool:
        x, rotary = call.x, call.rotary
        if x.shape[1] != 1 or call.mask is not None or call.cache is None or rotary is None:
            return False
        return all(map(_kind, (x, *rotary))) and rotary[0].dtype == rotary[1].dtype and rotary[0].dtype in abi.DTYPES

    def __call__(self, x: Tensor, arguments: dict[str, Any], passed: Passed) -> Tensor | None:
        """It makes few calls: each is slow once a layer's weights have passed through the CPU's caches."""
        cache, get = self.cache, arguments.get
        rotary, end = get("position_embeddings"), cache.end
        past = cache.in_view if cache.is_sliding else end - cache.start
        if rotary is not passed.rotary:
            passed.rotary, passed.rotary_kind = rotary, tuple(map(_kind, rotary)) if type(rotary) is tuple else None
        if (
            (passed.output_kind if x is passed.output else _kind(x)) != self.kind
            or passed.rotary_kind != self.rotary_kind
            or get("attention_mask") is not None
            or get("is_causal") is not self.causal_argument
            or get("cache") is not self.whole_cache
            or self.layers[self.index] is not cache
            or cache.key_rows is not self.keys
            or cache.value_rows is not self.values
            or end >= cache.capacity
            or past >= self.window
        ):
            return None
        for table, name, tensor, address in self.floats:
            if table.get(name) is not tensor or tensor.data_ptr() != address:
                return None
        y, first, ((keys, key_bytes), (values, value_bytes)) = torch.empty_like(x), end - past, self.buffers
        cos, sin = rotary  # type: ignore[misc]
        call = abi.CALL.pack(
            x.data_ptr(), self.dtype, y.data_ptr(), self.dtype, self.batch, 1, self.causal,
            cos.data_ptr(), self.rope_dtype, sin.data_ptr(), self.rope_dtype, *self.rope_sizes, *_UNUSED,
            keys + first * key_bytes, values + first * value_bytes, self.format, cache.capacity, past,
            *self.wide_fields,
        )  # fmt: skip
        if step := self.function(threads := torch.get_num_threads(), self.struct, call, 0):
            abi.resume_block(self.function, threads, self.struct, call, step)
        for _, _, tensor, address in self.floats:
            if tensor.data_ptr() != address:
                return None
        if cache.is_sliding:
            cache.commit(1)
        else:
            cache.end, cache.cumulative_length = end + 1, cache.cumulative_length + 1
        passed.output, passed.output_kind = y, self.kind
        return y
