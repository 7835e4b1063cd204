"""Attention for a ragged batch in two launches, straight on the caches' bytes.

The first norms and turns the heads, writes the new keys and values, and lets splits of the old keys run side by side.
The second adds the new keys, which only a finished launch is sure to have written, and joins the splits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....spec import Attention
from ..operands import Outputs
from ..table import StepTable
from . import launcher
from .launcher import norm_arguments, rows, vector
from .numbers import affine, fp16_at, load, load_biased, moments, sigmoid, store, store_inputs, tanh
from .rows import INT8, hadamard, read_rows, row_constants, store_fp16, take_outliers, write_row
from .table import SEGMENT_FIELDS, STATE_FIELDS, number, pointer

_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.bool: tl.uint8}
_LEAST_SPLIT, _MOST_SPLITS, _PROGRAMS_WANTED, _TILE = 128, 16, 512, 2048
LEAST_SPLIT, LOWEST = tl.constexpr(_LEAST_SPLIT), tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _prepared(
    row: tl.tensor, bias: tl.tensor, start: tl.tensor, weight: tl.tensor, shift: tl.tensor, cos: tl.tensor,
    sin: tl.tensor, NORM: tl.constexpr, EPS: tl.constexpr, OFFSET: tl.constexpr,
    ROTARY: tl.constexpr, HALVES: tl.constexpr, BY_PAIR: tl.constexpr, HEAD: tl.constexpr, SPAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the head that begins at the column `start`, after its bias, its norm and RoPE."""
    d = tl.arange(0, SPAN)
    x = load_biased(row, bias, start + d, d < HEAD)
    if NORM > 0:
        mean, gain = moments(x, d < HEAD, HEAD, NORM, EPS)
        x = affine((x - mean) * gain, weight, shift, d, d < HEAD, OFFSET)
    if ROTARY > 0:
        if HALVES:
            is_first, angle = d < ROTARY // 2, d % (ROTARY // 2)
            other = tl.where(is_first, d + ROTARY // 2, d - ROTARY // 2)
        else:
            is_first, angle, other = d % 2 == 0, d // 2, d ^ 1
        if not BY_PAIR:
            angle = d
        partner = load_biased(row, bias, start + other, d < ROTARY)
        if NORM > 0:
            partner = affine((partner - mean) * gain, weight, shift, other, d < ROTARY, OFFSET)
        turned = x * load(cos + angle, d < ROTARY) + tl.where(is_first, -partner, partner) * load(
            sin + angle, d < ROTARY
        )
        x = tl.where(d < ROTARY, turned, x)
    return x


@triton.jit
def _rows_of(state: tl.tensor, kv_head: tl.tensor, key: tl.tensor) -> tl.tensor:
    """The rows of a head's keys, which count from the first in view."""
    row, capacity = number(state, 5) + key, number(state, 3)
    return (kv_head * number(state, 4) + tl.where(row < capacity, row, row - capacity)).to(tl.int64)


@triton.jit
def _split_size(past: tl.tensor, splits: tl.tensor) -> tl.tensor:
    return tl.maximum((past + splits * 32 - 1) // (splits * 32) * 32, LEAST_SPLIT)


@triton.jit
def _attend(
    query: tl.tensor, apart: tl.tensor, segment: tl.tensor, state: tl.tensor, head: tl.tensor, place: tl.tensor,
    begin: tl.tensor, end: tl.tensor,
    SOFTCAP: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, CROSS: tl.constexpr, MASK: tl.constexpr,
    MASK_TYPE: tl.constexpr, GROUP: tl.constexpr, CODEC: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr,
    ROW: tl.constexpr, OUTLIERS: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the weighted sum of some values, the largest of their scores, and the sum of their weights.

    The query is in the cache's basis, with its outlier channels `apart`, and is its segment's token at `place`.
    """
    keys, values, past = pointer(state, 0, tl.uint8), pointer(state, 1, tl.uint8), number(state, 6)
    top, total, sums = tl.full((1,), LOWEST, tl.float32), tl.zeros((1,), tl.float32), tl.zeros((SPAN,), tl.float32)
    for start in range(begin, end, KEYS):
        key = start + tl.arange(0, KEYS)
        seen, row = key < end, _rows_of(state, head // GROUP, tl.minimum(key, end - 1))
        key_rows = keys + row * (ROW + 2 * OUTLIERS)
        scores = tl.sum(read_rows(key_rows, CODEC, DIM, SPAN, KEYS) * query[None, :], 1)
        if OUTLIERS > 0:
            channels = fp16_at(key_rows[:, None] + ROW, (tl.arange(0, 32) % OUTLIERS)[None, :])
            scores += tl.sum(channels * apart[None, :], 1)
        if SOFTCAP > 0:
            scores = tanh(scores / SOFTCAP) * SOFTCAP
        if MASK > 0:
            fields = segment + (7 if CROSS else 4)
            at = pointer(fields, 0, MASK_TYPE) + head * tl.load(fields + 1) + place * tl.load(fields + 2)
            entries = tl.load(at + key, seen, 0).to(tl.float32)
            if MASK == 1:
                seen &= entries != 0
            else:
                scores += entries
        elif not CROSS:
            behind, token = past + place - key, number(state, 7) - past + key
            if CAUSAL:
                seen &= behind >= 0
            if WINDOW > 0:
                seen &= tl.abs(behind) < WINDOW
            if number(segment, 3) > 0:
                seen &= tl.load(pointer(segment, 2, tl.uint8) + token, seen & (token < number(segment, 3)), 1) != 0
        scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 0))
        weights, fade = tl.exp(scores - new_top), tl.exp(top - new_top)
        sums = sums * fade + tl.sum(read_rows(values + row * ROW, CODEC, DIM, SPAN, KEYS) * weights[:, None], 0)
        top, total = new_top, total * fade + tl.sum(weights, 0)
    return sums, top, total


@triton.jit(do_not_specialize=["tokens", "splits"])
def _write_and_attend(
    heads: tl.tensor, partials: tl.tensor, tokens: tl.tensor, splits: tl.tensor,
    owners: tl.tensor, few: tl.tensor, places: tl.tensor, segments: tl.tensor, states: tl.tensor, angles: tl.tensor,
    q: tl.tensor, q_stride: tl.tensor, q_bias: tl.tensor, q_weight: tl.tensor, q_shift: tl.tensor,
    k: tl.tensor, k_stride: tl.tensor, k_bias: tl.tensor, k_weight: tl.tensor, k_shift: tl.tensor,
    v: tl.tensor, v_stride: tl.tensor, v_bias: tl.tensor, v_weight: tl.tensor, v_shift: tl.tensor,
    Q_NORM: tl.constexpr, Q_EPS: tl.constexpr, Q_OFFSET: tl.constexpr,
    K_NORM: tl.constexpr, K_EPS: tl.constexpr, K_OFFSET: tl.constexpr,
    V_NORM: tl.constexpr, V_EPS: tl.constexpr, V_OFFSET: tl.constexpr,
    ROTARY: tl.constexpr, HALVES: tl.constexpr, BY_PAIR: tl.constexpr, ANGLES: tl.constexpr, ANGLE_TYPE: tl.constexpr,
    SCALE: tl.constexpr, HEADS: tl.constexpr, Q_STEP: tl.constexpr, HEAD: tl.constexpr,
    SOFTCAP: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, CROSS: tl.constexpr, MASK: tl.constexpr,
    MASK_TYPE: tl.constexpr, GROUP: tl.constexpr, CODEC: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr,
    ROW: tl.constexpr, OUTLIERS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one token of a query head, or of a KV head after those. Those past `tokens` take later splits.

    Queries that SDPA will take go to `heads`, and so do the keys and values if there are no states.
    """
    token, head, split, d = tl.program_id(0), tl.program_id(1), 0, tl.arange(0, SPAN)
    owner, place, cos, sin, is_wanted = 0, 0, q, q, True
    if segments is not None:
        if token >= tokens:
            split = (token - tokens) % (splits - 1) + 1
            token = number(few, (token - tokens) // (splits - 1))
        owner = number(owners, token)
        segment = segments + owner * SEGMENT_FIELDS
        place = token - number(segment, 0)
    if ROTARY > 0:
        cos = pointer(angles, 2 * owner, ANGLE_TYPE) + place * ANGLES
        sin = pointer(angles, 2 * owner + 1, ANGLE_TYPE) + place * ANGLES
    at = token.to(tl.int64)
    out = heads + at * (HEADS + 2 * (HEADS // GROUP) * (states is None)) * HEAD + d
    if states is not None:
        state = states + owner * STATE_FIELDS
        past = number(state, 6)
        begin = split * _split_size(past, splits)
        is_wanted = (split == 0) | ((begin < past) & (head < HEADS))
    if is_wanted:
        if head < HEADS:
            query = _prepared(
                q + at * q_stride, q_bias, head * Q_STEP, q_weight, q_shift, cos, sin, Q_NORM, Q_EPS, Q_OFFSET,
                ROTARY, HALVES, BY_PAIR, HEAD, SPAN,
            )  # fmt: skip
            if states is None:  # noqa: SIM114 (the compiler takes this test, and the device the next)
                store(out + head * HEAD, query, d < HEAD)
            elif number(places, token) < 0:
                store(out + head * HEAD, query, d < HEAD)
            else:
                query, apart = query * SCALE, tl.zeros((32,), tl.float32)
                if OUTLIERS > 0:
                    chosen = pointer(state, 2, tl.int32) + head // GROUP * OUTLIERS
                    query, apart = take_outliers(query, chosen, OUTLIERS, SPAN)
                if CODEC >= INT8:
                    query = hadamard(query, DIM, SPAN)
                record = partials + (number(places, token) * HEADS + head).to(tl.int64) * (splits + 1) * (SPAN + 32)
                if split == 0:
                    tl.store(record + d, query)
                    tl.store(record + SPAN + tl.arange(0, 32), apart)
                end = tl.minimum(begin + _split_size(past, splits), past)
                sums, top, total = _attend(
                    query, apart, segment, state, head, place, begin, end,
                    SOFTCAP, CAUSAL, WINDOW, CROSS, MASK, MASK_TYPE, GROUP, CODEC, DIM, SPAN, ROW, OUTLIERS, KEYS,
                )  # fmt: skip
                record += (split + 1) * (SPAN + 32)
                tl.store(record + d, sums)
                tl.store(record + SPAN + tl.arange(0, 1), top)
                tl.store(record + SPAN + 1 + tl.arange(0, 1), total)
        elif k is not None:
            kv_head = head - HEADS
            key = _prepared(
                k + at * k_stride, k_bias, kv_head * HEAD, k_weight, k_shift, cos, sin, K_NORM, K_EPS, K_OFFSET,
                ROTARY, HALVES, BY_PAIR, HEAD, SPAN,
            )  # fmt: skip
            value = _prepared(
                v + at * v_stride, v_bias, kv_head * HEAD, v_weight, v_shift, cos, sin, V_NORM, V_EPS, V_OFFSET,
                0, HALVES, BY_PAIR, HEAD, SPAN,
            )  # fmt: skip
            if states is None:
                store(out + head * HEAD, key, d < HEAD)
                store(out + (head + HEADS // GROUP) * HEAD, value, d < HEAD)
            else:
                row = _rows_of(state, kv_head, past + place)
                key_row = pointer(state, 0, tl.uint8) + row * (ROW + 2 * OUTLIERS)
                if OUTLIERS > 0:
                    key, channels = take_outliers(key, pointer(state, 2, tl.int32) + kv_head * OUTLIERS, OUTLIERS, SPAN)
                    store_fp16(key_row + ROW + 2 * tl.arange(0, 32), channels, tl.arange(0, 32) < OUTLIERS)
                write_row(key_row, key, CODEC, DIM, SPAN)
                write_row(pointer(state, 1, tl.uint8) + row * ROW, value, CODEC, DIM, SPAN)


@triton.jit(do_not_specialize=["splits"])
def _attend_to_new(
    out: tl.tensor, partials: tl.tensor, splits: tl.tensor,
    owners: tl.tensor, few: tl.tensor, segments: tl.tensor, states: tl.tensor,
    sinks: tl.tensor, gates: tl.tensor, gate_stride: tl.tensor, gate_bias: tl.tensor, rotation: tl.tensor,
    HEADS: tl.constexpr, HEAD: tl.constexpr,
    SOFTCAP: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, CROSS: tl.constexpr, MASK: tl.constexpr,
    MASK_TYPE: tl.constexpr, GROUP: tl.constexpr, CODEC: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr,
    ROW: tl.constexpr, OUTLIERS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    token, head, d = number(few, tl.program_id(0)), tl.program_id(1), tl.arange(0, SPAN)
    owner = number(owners, token)
    segment, state = segments + owner * SEGMENT_FIELDS, states + owner * STATE_FIELDS
    past, record = (
        number(state, 6),
        partials + (tl.program_id(0) * HEADS + head).to(tl.int64) * (splits + 1) * (SPAN + 32),
    )
    end = past
    if not CROSS:
        end += number(segment, 1)
    query, apart = tl.load(record + d), tl.load(record + SPAN + tl.arange(0, 32))
    sums, top, total = _attend(
        query, apart, segment, state, head, token - number(segment, 0), past, end,
        SOFTCAP, CAUSAL, WINDOW, CROSS, MASK, MASK_TYPE, GROUP, CODEC, DIM, SPAN, ROW, OUTLIERS, KEYS,
    )  # fmt: skip
    for split in range(tl.cdiv(past, _split_size(past, splits))):
        part = record + (split + 1) * (SPAN + 32)
        new_top = tl.maximum(top, tl.load(part + SPAN))
        weight, fade = tl.exp(tl.load(part + SPAN) - new_top), tl.exp(top - new_top)
        top, total = new_top, total * fade + tl.load(part + SPAN + 1) * weight
        sums = sums * fade + tl.load(part + d) * weight
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32)
        new_top = tl.maximum(top, sink)
        sums, total = sums * tl.exp(top - new_top), total * tl.exp(top - new_top) + tl.exp(sink - new_top)
    if CODEC >= INT8:
        sums = hadamard(sums, DIM, SPAN)
    sums /= tl.where(total == 0, 1.0, total)
    if gates is not None:
        sums *= sigmoid(
            load_biased(gates + token.to(tl.int64) * gate_stride, gate_bias, (2 * head + 1) * HEAD + d, d < HEAD)
        )
    store_inputs(out + token.to(tl.int64) * HEADS * HEAD, sums, rotation, head * HEAD + d, (head + 1) * HEAD, SPAN)


class Attending(NamedTuple):
    """What the first launch leaves."""

    heads: Tensor  # [tokens, heads, head_dim]: the queries that SDPA will take, and without states the keys and values.
    partials: Tensor  # For each of the few tokens and each head: its query, and then each split's results.
    constants: dict[str, Any]


def _projection_arguments(name: str, outputs: Outputs | None) -> dict[str, Any]:
    values, stride = (None, 0) if outputs is None else rows(outputs.values)
    bias = None if outputs is None else vector(outputs.bias, outputs.values.shape[1], outputs.values)
    return {name: values, f"{name}_stride": stride, f"{name}_bias": bias}


def _rope_constants(op: Attention, layout: tuple[int, torch.dtype] | None) -> dict[str, Any]:
    size, dtype = layout or (0, torch.float32)
    return {
        "ROTARY": size * (2 if op.angles == "pair" else 1),
        "HALVES": op.rope == "halves",
        "BY_PAIR": op.angles != "channel",
        "ANGLES": size,
        "ANGLE_TYPE": _TYPES[dtype],
    }


def _attention_constants(op: Attention, table: StepTable, index: int) -> dict[str, Any]:
    constants = row_constants(op.head_dim, *(table.state_layouts[index] if table.state_layouts else ()))
    mask = table.mask_dtype(op.is_cross)
    return constants | {
        "HEADS": op.heads,
        "HEAD": op.head_dim,
        "SOFTCAP": float(op.softcap or 0),
        "CAUSAL": bool(op.causal),
        "WINDOW": op.window or 0,
        "CROSS": op.is_cross,
        "MASK": 0 if mask is None else 1 if mask == torch.bool else 2,
        "MASK_TYPE": _TYPES[mask or torch.bool],
        "GROUP": op.heads // op.kv_heads,
        "KEYS": min(_TILE // constants["SPAN"], 16),
        "threads": 512 if constants["SPAN"] >= 128 and constants["CODEC"] >= INT8.value else 256,
    }


def write_and_attend(
    op: Attention, qkv: list[Outputs], table: StepTable, index: int, rotary_kind: int | None, longest: int | None
) -> Attending:
    """Takes Q alone if the op has no new keys. `longest` bounds the keys in view, if it is known.

    `index` picks each sequence's state, and `rotary_kind` its angles. The norms of Q and K must be by head.
    """
    q, has_states, constants = qkv[0].values, bool(table.state_layouts), _attention_constants(op, table, index)
    tokens, heads, kv_heads, few = len(q), constants["HEADS"], constants["HEADS"] // constants["GROUP"], len(table.few)
    splits = max(1, min(_PROGRAMS_WANTED // (few * heads), _MOST_SPLITS)) if few else 1
    splits = splits if longest is None else max(1, min(splits, triton.cdiv(longest, _LEAST_SPLIT)))
    out = q.new_empty(tokens, heads + 2 * kv_heads * (not has_states), op.head_dim)
    partials = q.new_empty(max(few, 1) * heads, splits + 1, constants["SPAN"] + 32, dtype=torch.float32)
    arguments: dict[str, Any] = dict.fromkeys(("owners", "few", "places", "segments", "states", "angles"))
    if has_states or rotary_kind is not None:
        arguments |= {name: table.section(name) for name in ("owners", "places", "segments")}
        arguments["few"] = table.section("few" if few else "owners")
        arguments["states"] = table.section("states", index) if has_states else None
        arguments["angles"] = None if rotary_kind is None else table.section("angles", rotary_kind)
    for name, norm, outputs in zip("qkv", (op.q_norm, op.k_norm, op.v_norm), [*qkv, None, None], strict=False):
        arguments |= _projection_arguments(name, outputs) | norm_arguments(name, outputs and norm, op.head_dim, q)
    launcher.launch(
        _write_and_attend, (tokens + few * (splits - 1), heads + kv_heads * (len(qkv) > 1)),
        out, partials, tokens, splits, **arguments,
        **_rope_constants(op, None if rotary_kind is None else table.angle_layouts[rotary_kind]),
        SCALE=float(op.scale), Q_STEP=op.head_dim * (1 + op.gated), **constants,
    )  # fmt: skip
    return Attending(out, partials, constants)


def attend_to_new(
    op: Attention, begun: Attending, q: Outputs, table: StepTable, index: int, rotation: Tensor | None
) -> Tensor:
    """Returns [tokens, heads * head_dim], of which it fills the rows of the table's few tokens."""
    heads, partials, constants = begun
    out, gates = torch.empty_like(heads).flatten(1), _projection_arguments("gate", q if op.gated else None)
    launcher.launch(
        _attend_to_new, (len(table.few), constants["HEADS"]), out, partials, partials.shape[1] - 1,
        *map(table.section, ("owners", "few", "segments")), table.section("states", index),
        vector(op.sinks, constants["HEADS"], out), *gates.values(), vector(rotation, out.shape[1], out), **constants,
    )  # fmt: skip
    return out
