"""The torch block on a GPU, with RoPE, the cache write and decoding's attention in Triton where that works."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...kv.layer import KVLayer
from ...spec import Attention, Block
from ...state.codecs import Codec
from ..call import LayerCall
from ..torch import ops
from ..torch.attention import attend
from ..torch.block import TorchBlock
from ..verification import sample, verified
from .device import kernels, why_no_triton
from .linear import project, settle

_DECODE_TOKENS = 8


def _compare(
    codec: Codec, head_dim: int, wide_count: int, dtype: torch.dtype, device: torch.device
) -> list[tuple[Tensor, Tensor]]:
    """Writes two tokens after some others and attends, with a mask and without."""
    past, tokens, rotary_dim = 37, 2, head_dim // 4 * 2
    wide = torch.arange(wide_count, dtype=torch.int32, device="cpu").repeat(2, 1) if wide_count else None
    cache = KVLayer(codec)
    cache.prepare((2, 2, head_dim, device), dtype, lambda: wide)
    cache.append(*(sample(2, 2, 2, past, head_dim).to(device, dtype)))
    cache.reserve(tokens)
    q, k, v = sample(2, tokens, 8, head_dim).to(device, dtype).split([4, 2, 2], 2)
    angles = sample(2, tokens, rotary_dim // 2).repeat(1, 1, 2).to(device)
    rotary = angles.cos().to(dtype), angles.sin().to(dtype)
    turned = kernels().rotate_and_write(q, k, v, rotary, cache)
    keys, values = (each.float() for each in cache.read(0, past + tokens))
    pairs = [(turned, ops.rotate(q, *rotary))]
    for written, states, channels in ((keys, ops.rotate(k.float(), *rotary), cache.wide), (values, v, None)):
        written, states = written[:, :, past:], states.transpose(1, 2).float()
        expected = codec.decode(codec.encode(states, channels), head_dim, channels).to(dtype).float()
        # A tie may round either way, so a row that is as close to its source as the reference's counts as equal.
        ours, theirs = ((each - states).norm(dim=-1, keepdim=True) for each in (written, expected))
        pairs.append((torch.where(ours <= 1.05 * theirs, expected, written), expected))
    spec = Attention((), nn.Identity(), head_dim, head_dim**-0.5, causal=True)
    for mask in (None, (sample(2, 1, tokens, past + tokens) > -1).to(device)):
        expected = attend(spec, turned.float().transpose(1, 2), keys, values, mask, True).transpose(1, 2)
        pairs.append((kernels().attend(spec, turned, cache, tokens, mask, True), expected))
    return pairs


def cache_kernels_work(codec: Codec, head_dim: int, wide_count: int, dtype: torch.dtype, device: torch.device) -> bool:
    path = f"Triton attention on a {codec.name} cache ({dtype}, heads of {head_dim}, {wide_count} wide channels)"
    return not why_no_triton() and verified(path, device, lambda: _compare(codec, head_dim, wide_count, dtype, device))


class DeviceBlock(TorchBlock):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        qkv, *others = block.roles.values()
        for linears in (*((qkv[:1], qkv[1:]) if self.spec.source == "cross" else (qkv,)), *others):
            settle(linears)

    def project(self, linears: Sequence[nn.Module], x: Tensor) -> Tensor:
        return project(linears, x)

    def attention(self, call: LayerCall, q: Tensor, k: Tensor | None, v: Tensor | None) -> Tensor:
        cache = call.cache
        if cache is None or cache.codec is None:
            return super().attention(call, q, k, v)
        wide_count = 0 if cache.wide is None else cache.wide.shape[1]
        if not cache_kernels_work(cache.codec, self.spec.head_dim, wide_count, q.dtype, q.device):
            return super().attention(call, q, k, v)
        cache.reserve(call.new_keys)
        if k is not None:
            q = kernels().rotate_and_write(q, k, v, call.rotary, cache)
        # SDPA reads a float cache of its own dtype in place, on the matrix engine.
        if q.shape[1] > _DECODE_TOKENS or (cache.codec.dtype == q.dtype and not self.spec.softcap):
            return self.attend(call, q, None, None)
        return kernels().attend(self.spec, q, cache, call.new_keys, call.mask, call.causal)
