"""The short convolution and the gated delta net, for all the sequences of a step at once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....spec import GatedDeltaNet, Recurrent
from ....state.recurrent import row_size, snapshot_size
from ..table import StepTable
from . import launcher
from .launcher import norm_arguments, rows, vector
from .numbers import load, normalized, sigmoid, store
from .table import RECURRENT_FIELDS, SEGMENT_FIELDS, number, pointer

_CHANNELS, _COLUMNS = 256, 16


@triton.jit
def _snapshot(state: tl.tensor, ahead: tl.tensor, SNAPSHOT: tl.constexpr) -> tl.tensor:
    index = (number(state, 1) + ahead) % (number(state, 2) + 1)
    return pointer(state, 0, tl.float32) + index.to(tl.int64) * SNAPSHOT


@triton.jit
def _ahead(state: tl.tensor, place: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """How many snapshots on the memory after that token goes. Below 1, it is not kept."""
    return place + 1 - tokens + tl.minimum(number(state, 2), tokens)


@triton.jit
def _value_column(index: tl.tensor, KEYS: tl.constexpr, VALUES: tl.constexpr) -> tl.tensor:
    """The projections come in groups of q, k, v and z. A group has KEYS columns of q and VALUES of v."""
    return index // VALUES * (2 * KEYS + 2 * VALUES) + 2 * KEYS + index % VALUES


@triton.jit
def _convolve(
    out: tl.tensor, projected: tl.tensor, stride: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    owners: tl.tensor, segments: tl.tensor, states: tl.tensor,
    GROUPS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, TAPS: tl.constexpr, CHANNELS: tl.constexpr,
    SNAPSHOT: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """Without GROUPS it is a whole short convolution, and with them the first stage of a delta net."""
    token, channel = tl.program_id(0), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    owner, inside, column = number(owners, token), channel < CHANNELS, channel
    segment, state = segments + owner * SEGMENT_FIELDS, states + owner * RECURRENT_FIELDS
    place = token - number(segment, 0)
    ahead = _ahead(state, place, number(segment, 1))
    if GROUPS > 0:
        index = channel % (GROUPS * KEYS)
        of_keys = index // KEYS * (2 * KEYS + 2 * VALUES) + channel // (GROUPS * KEYS) * KEYS + index % KEYS
        of_values = _value_column(channel - 2 * GROUPS * KEYS, KEYS, VALUES)
        column = tl.where(channel < 2 * GROUPS * KEYS, of_keys, of_values)
    before, after = _snapshot(state, 0, SNAPSHOT) + channel, _snapshot(state, tl.maximum(ahead, 0), SNAPSHOT) + channel
    sums, places, is_kept = tl.zeros((SPAN,), tl.float32), tl.where(inside, place, 0), tl.where(inside, ahead, 0) > 0
    for tap in range(TAPS):
        behind = TAPS - 1 - tap
        row, is_new = projected + (token - behind).to(tl.int64) * stride + column, inside & (places >= behind)
        x = load(row, is_new)
        if GROUPS == 0:
            x *= load(row + 2 * CHANNELS, is_new)
        x += load(before + (TAPS + place - behind) * CHANNELS, inside & (places < behind))
        tl.store(after + tap * CHANNELS, x, is_kept)
        sums += x * load(weight + channel * TAPS + tap, inside)
    if bias is not None:
        sums += load(bias + channel, inside)
    if GROUPS > 0:
        sums *= sigmoid(sums)
    else:
        sums *= load(projected + token.to(tl.int64) * stride + CHANNELS + channel, inside)
    store(out + token.to(tl.int64) * CHANNELS + channel, sums, inside)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x / tl.sqrt(tl.sum(x * x, 0) + 1e-6)


@triton.jit
def _delta_rule(
    out: tl.tensor, mixed: tl.tensor, projected: tl.tensor, stride: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor,
    segments: tl.tensor, states: tl.tensor,
    GROUPS: tl.constexpr, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    MATRICES: tl.constexpr, ROW: tl.constexpr, SNAPSHOT: tl.constexpr, SPAN: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program holds some columns of one head's matrix in registers, and takes one sequence's tokens in turn."""
    head, d, column = tl.program_id(1), tl.arange(0, SPAN), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    segment, state = segments + tl.program_id(0) * SEGMENT_FIELDS, states + tl.program_id(0) * RECURRENT_FIELDS
    first, tokens = number(segment, 0), number(segment, 1)
    ALL_KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    ALL_VALUES: tl.constexpr = HEADS * VALUE_DIM
    SHARING: tl.constexpr = HEADS // GROUPS
    cell = MATRICES + (head * KEY_DIM + d[:, None]) * ROW + column[None, :]
    inside = (d < KEY_DIM)[:, None] & (column < VALUE_DIM)[None, :]
    matrix = load(_snapshot(state, 0, SNAPSHOT) + cell, inside)
    rate, shift = -tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head).to(tl.float32)
    key_channel = head // (HEADS // KEY_HEADS) * KEY_DIM + d
    gates = projected + 2 * (ALL_KEYS + ALL_VALUES) + head // SHARING * 2 * SHARING + head % SHARING
    for place in range(tokens):
        token = (first + place).to(tl.int64)
        row = mixed + token * (2 * ALL_KEYS + ALL_VALUES)
        q, k = _unit(load(row + key_channel, d < KEY_DIM)), _unit(load(row + ALL_KEYS + key_channel, d < KEY_DIM))
        v = load(row + 2 * ALL_KEYS + head * VALUE_DIM + column, column < VALUE_DIM)
        a = tl.load(gates + token * stride + SHARING).to(tl.float32) + shift
        small = tl.exp(-tl.abs(a))
        softplus = tl.maximum(a, 0.0) + tl.where(small < 1e-3, small - small * small / 2, tl.log(1 + small))
        matrix *= tl.exp(rate * softplus)
        delta = (v - tl.sum(matrix * k[:, None], 0)) * sigmoid(tl.load(gates + token * stride).to(tl.float32))
        matrix += k[:, None] * delta[None, :]
        result = tl.sum(matrix * q[:, None], 0) * KEY_DIM**-0.5
        tl.store(out + token * ALL_VALUES + head * VALUE_DIM + column, result, column < VALUE_DIM)
        ahead = _ahead(state, place, tokens)
        if ahead > 0:
            tl.store(_snapshot(state, ahead, SNAPSHOT) + cell, matrix, inside)


@triton.jit
def _gate_heads(
    out: tl.tensor, recalled: tl.tensor, projected: tl.tensor, stride: tl.tensor,
    head_weight: tl.tensor, head_shift: tl.tensor,
    HEAD_NORM: tl.constexpr, HEAD_EPS: tl.constexpr, HEAD_OFFSET: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr, VALUE_DIM: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    index, inside = tl.program_id(1) * VALUE_DIM + d, d < VALUE_DIM
    at = token * tl.num_programs(1) * VALUE_DIM + index
    x = normalized(load(recalled + at, inside), head_weight, head_shift, d, VALUE_DIM, HEAD_NORM, HEAD_EPS, HEAD_OFFSET)
    z = load(projected + token * stride + _value_column(index, KEYS, VALUES) + VALUES, inside)
    store(out + at, x * z * sigmoid(z), inside)


def _groups(op: Recurrent) -> dict[str, Any]:
    if not isinstance(op, GatedDeltaNet):
        return {"GROUPS": 0, "KEYS": 0, "VALUES": 0}
    count = op.key_heads if op.grouped else 1
    return {
        "GROUPS": count,
        "KEYS": op.key_heads * op.key_dim // count,
        "VALUES": op.value_heads * op.value_dim // count,
    }


def convolve(op: Recurrent, projected: Tensor, table: StepTable, index: int) -> Tensor:
    """Returns a short convolution's result, or a delta net's q, k and v in float32. `index` picks the states."""
    channels, dtype = op.channels, torch.float32 if isinstance(op, GatedDeltaNet) else projected.dtype
    out = projected.new_empty(len(projected), channels, dtype=dtype)
    launcher.launch(
        _convolve, (len(out), triton.cdiv(channels, _CHANNELS)), out, *rows(projected),
        vector(op.conv.weight, channels * op.taps, out), vector(op.conv.bias, channels, out),
        table.section("owners"), table.section("segments"), table.section("recurrent", index),
        **_groups(op), TAPS=op.taps, CHANNELS=channels, SNAPSHOT=snapshot_size(op), SPAN=_CHANNELS,
    )  # fmt: skip
    return out


def delta_rule(op: GatedDeltaNet, projected: Tensor, mixed: Tensor, table: StepTable, index: int) -> Tensor:
    """Takes what `convolve` returned, and returns the input of the op's last projection."""
    heads, groups = op.value_heads, _groups(op)
    recalled = mixed.new_empty(len(mixed), heads * op.value_dim)
    out, span = projected.new_empty(recalled.shape), triton.next_power_of_2(op.key_dim)
    launcher.launch(
        _delta_rule, (len(table.segments), heads, triton.cdiv(op.value_dim, _COLUMNS)), recalled, mixed,
        *rows(projected), vector(op.a_log, heads, out), vector(op.dt_bias, heads, out),
        table.section("segments"), table.section("recurrent", index),
        GROUPS=groups["GROUPS"], KEY_HEADS=op.key_heads, HEADS=heads, KEY_DIM=op.key_dim, VALUE_DIM=op.value_dim,
        MATRICES=op.taps * op.channels, ROW=row_size(op), SNAPSHOT=snapshot_size(op), SPAN=span, COLUMNS=_COLUMNS,
        threads=min(max(4 * span, 128), 512),
    )  # fmt: skip
    launcher.launch(
        _gate_heads, (len(out), heads), out, recalled, *rows(projected),
        **norm_arguments("head", op.norm, op.value_dim, out), KEYS=groups["KEYS"], VALUES=groups["VALUES"],
        VALUE_DIM=op.value_dim, SPAN=triton.next_power_of_2(op.value_dim),
    )  # fmt: skip
    return out
