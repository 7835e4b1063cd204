"""Matrices, blocks and calls as the structs of csrc/api.h.

Another thread may replace a module's tensors at any time. So each tensor is read once, into an alias. Its shape, dtype
and address all come from that alias, and the struct keeps the alias alive.
"""

import struct
from typing import Any

import torch
from torch import Tensor

from ...errors import Unsupported
from ...formats import Format
from ...kv.layer import KVLayer
from ...spec import Block, Branch, Norm
from ...spec.probes import ACTIVATIONS
from ..call import LayerCall
from . import abi
from .abi import NO_ARRAY, address, alias, array

_NORM_NUMBERS = {"rms": 1, "layer": 2}
_MOST_W8A8_COLUMNS = 2**31 // 128**2  # A row's sum stays in int32.
_NO_LINEAR = bytes(abi.LINEAR.size)
_NO_ROPE, _NO_MASK, _NO_CACHE = (0,) * 6, (0,) * 5, (0,) * 7


class Struct(bytes):
    """The bytes of a struct. They own the memory behind their addresses, so whoever has them may pass them on."""

    owners: tuple[object, ...]


def _owning(data: bytes, *owners: object) -> Struct:
    made = Struct(data)
    made.owners = owners
    return made


def _fields(*values: int | float | bytes) -> Struct:
    parts = (
        each if isinstance(each, bytes) else struct.pack("d" if isinstance(each, float) else "q", each)
        for each in values
    )
    return _owning(b"".join(parts), *values)


def _vector(tensor: Tensor | None, size: int) -> Struct:
    tensor = None if tensor is None else alias(tensor)
    return _owning(struct.pack("2q", *array(tensor, (size,))), tensor)


def dense_matrix(weight: Tensor, bias: Tensor | None, shape: tuple[int, int]) -> Struct:
    weight, bias = alias(weight), None if bias is None else alias(bias)
    return _owning(abi.LINEAR.pack(0, *shape, *array(weight, shape), *array(bias, shape[:1]), 0, 0), weight, bias)


def packed_matrix(
    format: Format,
    packed: Tensor,
    shape: tuple[int, int],
    bias: Tensor | None = None,
    w8a8_scales: tuple[Tensor, Tensor] | None = None,
) -> Struct:
    packed, bias, scales = alias(packed), None if bias is None else alias(bias), (0, 0)
    if packed.shape != format.shape(*shape) or packed.element_size() != 1 or not packed.is_contiguous():
        raise Unsupported(f"a {packed.dtype} tensor of shape {tuple(packed.shape)} is no {format} matrix of {shape}")
    if w8a8_scales is not None:
        w8a8_scales = per_channel, step = alias(w8a8_scales[0]), alias(w8a8_scales[1])
        if shape[1] > _MOST_W8A8_COLUMNS or {per_channel.dtype, step.dtype} != {torch.float32}:
            raise Unsupported("a w8a8 linear is too wide, or its scales are not float32")
        scales = array(per_channel, shape[1:])[0], array(step, (1,))[0]
    data = abi.LINEAR.pack(
        abi.FORMAT_NUMBERS[format.name], *shape, address(packed), 0, *array(bias, shape[:1]), *scales
    )
    return _owning(data, packed, bias, w8a8_scales)


def linear(module: Any, shape: tuple[int, int] | None = None) -> Struct:
    """The module's matrix, which must have `shape` if that is given."""
    shape = shape or (module.out_features, module.in_features)
    if getattr(module, "format", None) is None:
        return dense_matrix(module.weight, module.bias, shape)
    format = module.format
    scales = (module.input_scale, module.static_scale) if format.name == "w8a8" else None
    return packed_matrix(format, module.packed(), shape, module.bias, scales)


def _norm(norm: Norm | None, size: int) -> Struct:
    if norm is None:
        return _fields(0, *NO_ARRAY, *NO_ARRAY, 0.0, 0.0)
    weight, bias = _vector(norm.weight, size), _vector(norm.bias, size)
    return _fields(_NORM_NUMBERS[norm.kind], weight, bias, float(norm.eps), float(norm.offset))


def _branch(branch: Branch, width: int) -> Struct:
    gated = branch.gate is not None
    scale = _vector(branch.gate, 1) if gated else _vector(branch.scale, width)
    return _fields(_norm(branch.pre_norm, width), _norm(branch.post_norm, width), scale, gated)


def block(block: Block) -> Struct:
    """The core itself checks that the matrices' shapes fit the block's sizes."""
    attention, mlp = block.attention.op, block.mlp.op
    width, heads, kv_heads, head_dim = map(int, (block.width, attention.heads, attention.kv_heads, attention.head_dim))
    spans_heads = attention.qk_norm_scope == "width"
    return _fields(
        *(width, heads, kv_heads, head_dim, int(attention.window or 0)),
        attention.source == "cross",
        bool(block.parallel),
        float(attention.scale),
        float(attention.softcap or 0),
        _branch(block.attention, width),
        _branch(block.mlp, width),
        len(attention.qkv),
        *map(linear, attention.qkv),
        _NO_LINEAR * (3 - len(attention.qkv)),
        linear(attention.out),
        _norm(attention.q_norm, heads * head_dim if spans_heads else head_dim),
        _norm(attention.k_norm, kv_heads * head_dim if spans_heads else head_dim),
        spans_heads,
        2 if mlp.packed_gate else mlp.gate is not None,
        list(ACTIVATIONS).index(mlp.activation_name),
        _NO_LINEAR if mlp.gate is None else linear(mlp.gate),
        linear(mlp.up),
        linear(mlp.down),
    )


def _floats(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.dtype in abi.DTYPES else tensor.float().contiguous()


def _cache(cache: KVLayer, keys: Tensor, values: Tensor, wide: Tensor | None) -> tuple[int, ...]:
    past = cache.in_view
    first = (cache.end - past) * keys.element_size()
    assert cache.codec is not None
    return (
        keys.data_ptr() + first * keys.stride(2),
        values.data_ptr() + first * values.stride(2),
        abi.CACHE_NUMBERS[cache.codec.name],
        keys.shape[2],
        past,
        *(NO_ARRAY if wide is None else (wide.data_ptr(), wide.shape[1])),
    )


def call(call: LayerCall) -> tuple[Struct, Tensor]:
    """The call, and the tensor that it will write its output to. It also reserves room in the cache."""
    x, rotary, mask, causal, cache, new_keys, source, row_scale = call
    x = x.contiguous()
    batch, tokens, _ = x.shape
    given, y = array(x), torch.empty_like(x)
    rope: tuple[int, ...] = _NO_ROPE
    if rotary is not None:
        rotary = cos, sin = _floats(rotary[0]), _floats(rotary[1])
        rope_batch, _, rotary_dim = cos.shape
        rope = (*array(cos), *array(sin), rotary_dim, tokens * rotary_dim if rope_batch > 1 else 0)
    mask_fields: tuple[int, ...] = _NO_MASK
    if mask is not None:
        mask = mask if mask.dtype in abi.MASK_DTYPES else mask.float()
        mask = mask if mask.stride(3) == 1 else mask.contiguous()
        strides = (stride if size > 1 else 0 for size, stride in zip(mask.shape[:3], mask.stride(), strict=False))
        mask_fields = (address(mask), abi.MASK_DTYPES[mask.dtype], *strides)
    source = None if source is None else _floats(source)
    row_scale = None if row_scale is None else _floats(row_scale)
    extras = (*array(source), 0 if source is None else new_keys, *array(row_scale))
    buffers = None
    cache_fields: tuple[int, ...] = _NO_CACHE
    if cache is not None:
        cache.reserve(new_keys)
        buffers = (cache.key_rows, cache.value_rows, cache.wide)
        cache_fields = _cache(cache, *buffers)
    data = abi.CALL.pack(
        *given, y.data_ptr(), given[1], batch, tokens, bool(causal), *rope, *mask_fields, *extras, *cache_fields
    )
    return _owning(data, x, y, rotary, mask, source, row_scale, buffers), y
