"""Decoding calls a layer in the same way for every token. On a small model, checking that afresh costs 5% of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..call import LayerCall
from . import abi

_UNUSED = (0,) * 10  # The mask, and the inputs of cross attention.


def _kind(tensor: Any) -> tuple[Any, ...] | None:
    """Tensors of one kind pass the same checks."""
    if type(tensor) is not Tensor or not tensor.is_cpu or not tensor.is_contiguous() or tensor.is_neg():
        return None
    return None if tensor.data_ptr() % 4 else (tensor.shape, tensor.dtype)


class Repeat:
    """A checked call on one unmasked token, for the tokens after it. It gives None for any call that differs."""

    def __init__(self, run: Callable[[bytes], None], call: LayerCall) -> None:
        cache = call.cache
        assert cache is not None and cache.codec is not None and call.rotary is not None
        self.run, self.cache, self.causal = run, cache, call.causal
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

    def __call__(self, x: Tensor, rotary: Any) -> Tensor | None:
        cache = self.cache
        if (
            _kind(x) != self.kind
            or type(rotary) is not tuple
            or tuple(map(_kind, rotary)) != self.rotary_kind
            or cache.key_rows is not self.keys
            or cache.value_rows is not self.values
            or cache.end >= cache.capacity
        ):
            return None
        y, past = torch.empty_like(x), cache.in_view
        first, ((keys, key_bytes), (values, value_bytes)) = cache.end - past, self.buffers
        arguments = abi.CALL.pack(
            x.data_ptr(), self.dtype, y.data_ptr(), self.dtype, self.batch, 1, self.causal,
            rotary[0].data_ptr(), self.rope_dtype, rotary[1].data_ptr(), self.rope_dtype, *self.rope_sizes, *_UNUSED,
            keys + first * key_bytes, values + first * value_bytes, self.format, cache.capacity, past,
            *self.wide_fields,
        )  # fmt: skip
        self.run(arguments)
        cache.commit(1)
        return y
