"""Decoding's attention, read straight from the cache's bytes. Splits of keys run side by side and are then joined."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....spec import Attention
from ....state import KVState
from . import launcher
from .rows import INT8, fp16_at, hadamard, read_rows, state_arguments, take_outliers

_SPLIT, _KEYS = 256, 32


@triton.jit(do_not_specialize=["capacity", "head_rows", "first", "count", "tokens", "mask_head", "mask_token"])
def _attend_split(
    keys: tl.tensor, values: tl.tensor, outliers: tl.tensor, capacity: tl.tensor, head_rows: tl.tensor,
    first: tl.tensor, count: tl.tensor, tokens: tl.tensor, q: tl.tensor, partials: tl.tensor,
    mask: tl.tensor, mask_head: tl.tensor, mask_token: tl.tensor,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, MASK: tl.constexpr,
    GROUP: tl.constexpr, CODEC: tl.constexpr, HEAD: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr,
    ROW: tl.constexpr, OUTLIERS: tl.constexpr, SPLIT: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Leaves [weighted sums of values][largest score][sum of weights] for one token, head and split."""
    token, head, split, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2), tl.num_programs(1)
    d = tl.arange(0, SPAN)
    query = tl.load(q + (token * heads + head) * HEAD + d, d < HEAD, 0.0).to(tl.float32) * SCALE
    if OUTLIERS > 0:
        query, query_outliers = take_outliers(query, outliers + head // GROUP * OUTLIERS, OUTLIERS, SPAN)
    if CODEC >= INT8:
        query = hadamard(query, DIM, SPAN)
    first_row = (head // GROUP).to(tl.int64) * head_rows
    top, total, sums = tl.full((1,), -3e38, tl.float32), tl.zeros((1,), tl.float32), tl.zeros((SPAN,), tl.float32)
    for start in range(split * SPLIT, tl.minimum(split * SPLIT + SPLIT, count), KEYS):
        key = start + tl.arange(0, KEYS)
        seen, row = key < count, first_row + (first + tl.minimum(key, count - 1)) % capacity
        key_rows = keys + row * (ROW + 2 * OUTLIERS)
        scores = tl.sum(read_rows(key_rows, CODEC, DIM, SPAN) * query[None, :], 1)
        if OUTLIERS > 0:
            scores += tl.sum(
                fp16_at(key_rows[:, None] + ROW + 2 * (tl.arange(0, 32) % OUTLIERS)[None, :]) * query_outliers[None, :],
                1,
            )
        if SOFTCAP > 0:
            decay = tl.exp(-2 * tl.abs(scores) / SOFTCAP)
            scores = tl.where(scores < 0, -SOFTCAP, SOFTCAP) * (1 - decay) / (1 + decay)
        if CAUSAL:
            behind = count - tokens + token - key
            seen &= behind >= 0
            if WINDOW > 0:
                seen &= behind < WINDOW
        if MASK > 0:
            entries = tl.load(mask + head * mask_head + token * mask_token + key, seen, 0).to(tl.float32)
            if MASK == 1:
                seen &= entries != 0
            else:
                scores += entries
        scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 0))
        weights, fade = tl.exp(scores - new_top), tl.exp(top - new_top)
        sums = sums * fade + tl.sum(read_rows(values + row * ROW, CODEC, DIM, SPAN) * weights[:, None], 0)
        top, total = new_top, total * fade + tl.sum(weights, 0)
    out = partials + ((token * heads + head) * tl.num_programs(2) + split) * (SPAN + 2)
    tl.store(out + d, sums)
    tl.store(out + SPAN + tl.arange(0, 1), top)
    tl.store(out + SPAN + 1 + tl.arange(0, 1), total)


@triton.jit(do_not_specialize=["splits"])
def _join(
    partials: tl.tensor, out: tl.tensor, splits: tl.tensor,
    CODEC: tl.constexpr, HEAD: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    index, d = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    top, total, sums = tl.full((1,), -3e38, tl.float32), tl.zeros((1,), tl.float32), tl.zeros((SPAN,), tl.float32)
    for split in range(splits):
        part = partials + (index * splits + split) * (SPAN + 2)
        new_top = tl.maximum(top, tl.load(part + SPAN))
        weight, fade = tl.exp(tl.load(part + SPAN) - new_top), tl.exp(top - new_top)
        top, total = new_top, total * fade + tl.load(part + SPAN + 1) * weight
        sums = sums * fade + tl.load(part + d) * weight
    if CODEC >= INT8:
        sums = hadamard(sums, DIM, SPAN)
    tl.store(out + index * HEAD + d, sums / tl.where(total == 0, 1.0, total), d < HEAD)


def attend(op: Attention, q: Tensor, state: KVState, new_keys: int, mask: Tensor | None) -> Tensor:
    """Attends with [1, tokens, heads, head_dim] queries to the keys in view and the `new_keys` just written."""
    _, tokens, heads, head_dim = q.shape
    buffers, constants = state_arguments(state, head_dim)
    count = state.in_view + new_keys
    splits = triton.cdiv(count, _SPLIT)
    partials, out = (
        q.new_empty(tokens * heads, splits, constants["SPAN"] + 2, dtype=torch.float32),
        q.new_empty(q.shape),
    )
    kind, entries = 0, q
    if mask is not None:
        kind, entries = (1, mask.view(torch.uint8)) if mask.dtype == torch.bool else (2, mask)
        entries = (entries if entries.stride(-1) == 1 else entries.contiguous()).expand(1, heads, tokens, count)
    launcher.launch(
        _attend_split, (tokens, heads, splits), *buffers, state.row_of(state.length - state.in_view), count,
        tokens, q.contiguous(), partials, entries, *entries.stride()[1:3],
        SCALE=float(op.scale), SOFTCAP=float(op.softcap or 0), CAUSAL=op.causal and mask is None,
        WINDOW=op.window or 0, MASK=kind, GROUP=heads // state.heads,
        SPLIT=_SPLIT, KEYS=_KEYS, **constants,
    )  # fmt: skip
    launcher.launch(
        _join,
        (len(partials),),
        partials,
        out,
        splits,
        **{name: constants[name] for name in ("CODEC", "HEAD", "DIM", "SPAN")},
    )
    return out
