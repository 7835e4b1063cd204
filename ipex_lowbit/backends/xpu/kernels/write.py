"""RoPE, rounding and the cache write in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from ....state import KVState
from . import launcher
from .rows import state_arguments, store_fp16, take_outliers, write_row


@triton.jit
def _turned(
    head: tl.tensor, cos: tl.tensor, sin: tl.tensor, ROTARY: tl.constexpr, HEAD: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    d = tl.arange(0, SPAN)
    x = tl.load(head + d, d < HEAD, 0.0).to(tl.float32)
    if ROTARY > 0:
        first = d < ROTARY // 2
        partner = tl.load(head + tl.where(first, d + ROTARY // 2, d - ROTARY // 2), d < ROTARY, 0.0).to(tl.float32)
        x = x * tl.load(cos + d, d < ROTARY, 1.0).to(tl.float32) + tl.where(first, -partner, partner) * tl.load(
            sin + d, d < ROTARY, 0.0
        ).to(tl.float32)
    return x


@triton.jit(do_not_specialize=["capacity", "head_rows", "end"])
def _rotate_and_write(
    keys: tl.tensor, values: tl.tensor, outliers: tl.tensor, capacity: tl.tensor, head_rows: tl.tensor,
    end: tl.tensor,
    q: tl.tensor, k: tl.tensor, v: tl.tensor, q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, turned: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, ROTARY: tl.constexpr, CODEC: tl.constexpr, HEAD: tl.constexpr,
    DIM: tl.constexpr, SPAN: tl.constexpr, ROW: tl.constexpr, OUTLIERS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one token of one KV head, or of one query head after those."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    cos, sin = cos + token * ROTARY, sin + token * ROTARY
    if head < KV_HEADS:
        row = head.to(tl.int64) * head_rows + (end + token) % capacity
        key, key_row = (
            _turned(k + token * k_stride + head * HEAD, cos, sin, ROTARY, HEAD, SPAN),
            keys + row * (ROW + 2 * OUTLIERS),
        )
        if OUTLIERS > 0:
            key, channels = take_outliers(key, outliers + head * OUTLIERS, OUTLIERS, SPAN)
            store_fp16(key_row + ROW + 2 * tl.arange(0, 32), channels, tl.arange(0, 32) < OUTLIERS)
        write_row(key_row, key, CODEC, DIM, SPAN)
        write_row(
            values + row * ROW, _turned(v + token * v_stride + head * HEAD, cos, sin, 0, HEAD, SPAN), CODEC, DIM, SPAN
        )
    else:
        at, d = (head - KV_HEADS) * HEAD, tl.arange(0, SPAN)
        tl.store(
            turned + token * HEADS * HEAD + at + d,
            _turned(q + token * q_stride + at, cos, sin, ROTARY, HEAD, SPAN),
            d < HEAD,
        )


def _by_token(heads: Tensor) -> Tensor:
    """Returns the heads as [tokens, all channels], without copying a slice of a merged projection."""
    rows = heads.flatten(2).flatten(0, 1)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def rotate_and_write(q: Tensor, k: Tensor, v: Tensor, rotary: tuple[Tensor, Tensor] | None, state: KVState) -> Tensor:
    """Takes [1, tokens, heads, head_dim], writes into the state's reserved room, and returns the turned queries."""
    _, tokens, kv_heads, head_dim = k.shape
    buffers, constants = state_arguments(state, head_dim)
    states = [_by_token(each) for each in (q, k, v)]
    cos, sin = (each.contiguous() for each in rotary) if rotary else (k, k)
    turned, heads = (q.new_empty(q.shape), q.shape[2]) if rotary else (q, 0)
    launcher.launch(
        _rotate_and_write, (tokens, kv_heads + heads), *buffers, state.row_of(state.length), *states,
        *(each.stride(0) for each in states), cos, sin, turned,
        HEADS=heads, KV_HEADS=kv_heads, ROTARY=cos.shape[2] if rotary else 0, **constants,
    )  # fmt: skip
    return turned
