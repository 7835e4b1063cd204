"""A block as one native call."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...errors import Unsupported
from ...kv.layer import KVLayer
from ...models import Block, Branch, Norm
from ...models.probes import ACTIVATIONS
from ..call import LayerCall
from ..torch.block import TorchBlock
from . import abi, library
from .abi import NO_ARRAY, array, fields
from .linear import linear

_NO_MASK = (0,) * 5
_NO_CACHE = (0,) * 7


def _norm(norm: Norm | None) -> bytes:
    if norm is None:
        return fields(0, *NO_ARRAY, *NO_ARRAY, 0.0, 0.0)
    return fields(
        1 if norm.kind == "rms" else 2, *array(norm.weight), *array(norm.bias), float(norm.eps), float(norm.offset)
    )


def _branch(branch: Branch) -> bytes:
    gated = branch.gate is not None
    return fields(
        _norm(branch.pre_norm), _norm(branch.post_norm), *array(branch.gate if gated else branch.scale), gated
    )


def _floats(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.dtype in abi.DTYPES else tensor.float().contiguous()


def _cache(cache: KVLayer) -> tuple[int, ...]:
    """The buffers are the layer's own allocations, and `reserve` has made room in them."""
    keys, values, wide, past = cache.key_rows, cache.value_rows, cache.wide, cache.in_view
    first = (cache.end - past) * keys.element_size()
    assert cache.codec is not None
    return (
        keys.data_ptr() + first * keys.stride(2),
        values.data_ptr() + first * values.stride(2),
        abi.CACHE_NUMBERS[cache.codec.name],
        cache.capacity,
        past,
        *(NO_ARRAY if wide is None else (wide.data_ptr(), wide.shape[1])),
    )


class NativeBlock(TorchBlock):
    """Holds the addresses of the block's own tensors, so that a change of their values shows at once."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        core = library.core()
        assert core is not None
        self.run = core.block
        attention, mlp = block.attention.op, block.mlp.op
        sizes = (block.width, attention.heads, attention.kv_heads, attention.head_dim, attention.window or 0)
        self.struct = fields(
            *map(int, sizes),
            attention.source == "cross",
            bool(block.parallel),
            float(attention.scale),
            float(attention.softcap or 0),
            _branch(block.attention),
            _branch(block.mlp),
            len(attention.qkv),
            *map(abi.linear, attention.qkv),
            abi.NO_LINEAR * (3 - len(attention.qkv)),
            abi.linear(attention.out),
            _norm(attention.q_norm),
            _norm(attention.k_norm),
            attention.qk_norm_scope == "width",
            2 if mlp.packed_gate else mlp.gate is not None,
            list(ACTIVATIONS).index(mlp.activation_name),
            abi.NO_LINEAR if mlp.gate is None else abi.linear(mlp.gate),
            abi.linear(mlp.up),
            abi.linear(mlp.down),
        )

    def project(self, linears: Sequence[nn.Module], x: Tensor) -> Tensor:
        return torch.cat([linear(each, x) for each in linears], -1)

    def __call__(self, call: LayerCall) -> Tensor:
        x, rotary, mask, causal, cache, new_keys, source, row_scale = call
        if torch._C._get_tracing_state():
            raise Unsupported("the model is being traced")
        x = x.contiguous()
        batch, tokens, _ = x.shape
        given, y = array(x), torch.empty_like(x)
        rope: tuple[int, ...] = (0,) * 6
        if rotary is not None:
            cos, sin = _floats(rotary[0]), _floats(rotary[1])
            rope_batch, _, rotary_dim = cos.shape
            rope = (*array(cos), *array(sin), rotary_dim, tokens * rotary_dim if rope_batch > 1 else 0)
        mask_fields: tuple[int, ...] = _NO_MASK
        if mask is not None:
            mask = mask if mask.dtype in abi.MASK_DTYPES else mask.float()
            mask = mask if mask.stride(3) == 1 else mask.contiguous()
            strides = (stride if size > 1 else 0 for size, stride in zip(mask.shape[:3], mask.stride(), strict=False))
            mask_fields = (abi.address(mask), abi.MASK_DTYPES[mask.dtype], *strides)
        source = None if source is None else _floats(source)
        row_scale = None if row_scale is None else _floats(row_scale)
        extras = (*array(source), 0 if source is None else new_keys, *array(row_scale))
        if cache is not None:
            cache.reserve(new_keys)
            buffers = (cache.key_rows, cache.value_rows, cache.wide)  # noqa: F841 (kept alive while the GIL is released)
        arguments = abi.CALL.pack(
            *given, y.data_ptr(), given[1], batch, tokens, causal, *rope, *mask_fields, *extras,
            *(_NO_CACHE if cache is None else _cache(cache)),
        )  # fmt: skip
        abi.run_block(self.run, self.struct, arguments)
        if cache is not None:
            cache.commit(new_keys)
        return y
