"""The torch runner on a GPU, with RoPE, the cache write and decoding's attention in Triton where that works."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...formats.matrix import Operand
from ...spec import Attention, Stack
from ...spec.projections import base_of
from ...state import KVState, SlidingWindowState
from ...state.codecs import Codec
from ..step import Segment
from ..torch import ops
from ..torch.attention import attend, mask_between
from ..torch.runner import TorchRunner, angles_of, mask_of, visible_keys
from ..verification import sample, verified
from .device import kernels, why_no_triton
from .linear import embedding, ensure_merged, project

_DECODE_TOKENS = 8


def _compare(
    codec: Codec, head_dim: int, outlier_count: int, dtype: torch.dtype, device: torch.device
) -> list[tuple[Tensor, Tensor]]:
    """Writes two tokens on either side of a ring's end, and attends, with a mask and without."""
    past, tokens, rotary_dim = 37, 2, head_dim // 4 * 2
    outliers = torch.arange(outlier_count, dtype=torch.int32, device="cpu").repeat(2, 1).to(device)
    state = SlidingWindowState(past + 1, codec, 2, head_dim, device, outliers if outlier_count else None)
    state.reserve(past + tokens)
    state.length = state.capacity - 1 - past
    state.write(*sample(2, 2, past, head_dim).to(device, dtype))
    first, state.length = state.length, state.length + past
    q, k, v = sample(1, tokens, 8, head_dim).to(device, dtype).split([4, 2, 2], 2)
    angles = sample(1, tokens, rotary_dim // 2).repeat(1, 1, 2).to(device)
    rotary = angles.cos().to(dtype), angles.sin().to(dtype)
    turned = kernels().rotate_and_write(q, k, v, rotary, state)
    keys, values = (each[None].to(dtype).float() for each in state.read(first, state.length + tokens))
    pairs = [(turned, ops.rotate(q, *rotary))]
    for written, states, channels in ((keys, ops.rotate(k.float(), *rotary), state.outliers), (values, v, None)):
        written, states = written[:, :, past:], states.transpose(1, 2).float()
        expected = codec.decode(codec.encode(states, channels), head_dim, channels).to(dtype).float()
        # A tie may round either way, so a row that is as close to its source as the reference's counts as equal.
        ours, theirs = ((each - states).norm(dim=-1, keepdim=True) for each in (written, expected))
        pairs.append((torch.where(ours <= 1.05 * theirs, expected, written), expected))
    op = Attention((), nn.Identity(), head_dim, head_dim**-0.5, causal=True)
    for mask in (None, (sample(1, 1, tokens, past + tokens) > -1).to(device)):
        expected = attend(op, turned.float().transpose(1, 2), keys, values, mask).transpose(1, 2)
        pairs.append((kernels().attend(op, turned, state, tokens, mask), expected))
    return pairs


def cache_kernels_work(
    codec: Codec, head_dim: int, outlier_count: int, dtype: torch.dtype, device: torch.device
) -> bool:
    path = f"Triton attention on a {codec.name} cache ({dtype}, heads of {head_dim}, {outlier_count} outlier channels)"
    return not why_no_triton() and verified(
        path, device, lambda: _compare(codec, head_dim, outlier_count, dtype, device)
    )


class DeviceRunner(TorchRunner):
    def __init__(self, stack: Stack) -> None:
        super().__init__(stack)
        for sublayer in (each for layer in stack.layers for each in layer.sublayers):
            for linears in sublayer.op.linear_groups:
                if linears:
                    ensure_merged([base_of(each) for each in linears])

    def project(self, linears: Sequence[nn.Module], x: Tensor) -> Tensor:
        return project(linears, x)

    def look_up(self, table: Operand, ids: Tensor) -> Tensor:
        return embedding(table, ids)

    def attend(
        self, op: Attention, segment: Segment, state: KVState | None, rotary_kind: int, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        outlier_count = 0 if state is None or state.outliers is None else state.outliers.shape[1]
        if state is None or op.rope == "neighbours" or op.borrowed_heads:
            return super().attend(op, segment, state, rotary_kind, q, k, v)
        if not cache_kernels_work(state.codec, op.head_dim, outlier_count, q.dtype, q.device):
            return super().attend(op, segment, state, rotary_kind, q, k, v)
        if new_keys := k.shape[1]:
            q = kernels().rotate_and_write(q, k, v, angles_of(op, segment, rotary_kind), state)
        first, end = state.length - state.in_view, state.length + new_keys
        # SDPA reads a float cache of its own dtype in place, on the matrix engine, unless the ring has wrapped.
        suits_sdpa = state.codec.dtype == q.dtype and not op.softcap and len(state.runs(first, end)) == 1
        if q.shape[1] > _DECODE_TOKENS or suits_sdpa or op.sinks is not None or (op.window and not op.causal):
            return self.attend_to_state(op, segment, state, q, new_keys)
        mask = mask_of(op, segment)
        if (visible := visible_keys(op, segment, first, end)) is not None:
            mask = mask_between(op, range(state.in_view, end - first), range(end - first), visible, q.device)
        return kernels().attend(op, q, state, new_keys, mask)
