"""Matmuls and lookups on the stored panels, for one matrix or for a stack of experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats import PANEL, Format
from . import launcher
from .numbers import store
from .panels import format_arguments, quad_weights, tile_weights

_QUADS, _COLS = 64, 128
_TILE_TOKENS, _TILE_ROWS = 16, 64


@triton.jit(do_not_specialize=["count"])
def _gemv(
    y: tl.tensor, x: tl.tensor, panels: tl.tensor, experts: tl.tensor, count: tl.tensor, rows: tl.tensor,
    cols: tl.tensor, panel_bytes: tl.tensor, codebook: tl.tensor,
    BITS: tl.constexpr, ZERO: tl.constexpr, HEADER: tl.constexpr, RUN: tl.constexpr, BF16: tl.constexpr,
    SUPER: tl.constexpr, FACTORS: tl.constexpr, SHARE: tl.constexpr, QUADS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one panel for one row of y. Neighbouring programs share a panel, which is then read once."""
    visit, index, lane = tl.program_id(0) % count, tl.program_id(0) // count, tl.arange(0, 16)
    number = index
    if experts is not None:
        number += tl.load(experts + visit) * (rows // 16)
    panel, inputs = panels + number.to(tl.int64) * panel_bytes, x + (visit // SHARE).to(tl.int64) * cols
    sums = tl.zeros((QUADS, 16), tl.float32)
    for first in range(0, cols, 4 * QUADS):
        quad = first // 4 + tl.arange(0, QUADS)[:, None]
        a, b, c, d = quad_weights(
            panel, lane[None, :], quad, cols, codebook, BITS, ZERO, HEADER, RUN, BF16, SUPER, FACTORS
        )
        at = inputs + tl.minimum(4 * quad, cols - 4)
        products = a * tl.load(at).to(tl.float32) + b * tl.load(at + 1).to(tl.float32)
        products += c * tl.load(at + 2).to(tl.float32) + d * tl.load(at + 3).to(tl.float32)
        sums += tl.where(4 * quad < cols, products, 0.0)
    store(y + visit.to(tl.int64) * rows + index * 16 + lane, tl.sum(sums, 0), lane < 16)


@triton.jit(do_not_specialize=["count"])
def _gemm(
    y: tl.tensor, x: tl.tensor, panels: tl.tensor, order: tl.tensor, starts: tl.tensor, count: tl.tensor,
    rows: tl.tensor, cols: tl.tensor, panel_bytes: tl.tensor, codebook: tl.tensor,
    BITS: tl.constexpr, ZERO: tl.constexpr, HEADER: tl.constexpr, RUN: tl.constexpr, BF16: tl.constexpr,
    SUPER: tl.constexpr, FACTORS: tl.constexpr, SHARE: tl.constexpr, EXPERTS: tl.constexpr, SPAN: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes TOKENS rows of y that have one expert. `order` sorts those rows, and `starts` divides them."""
    tile, expert = tl.program_id(0), 0
    begin, end = tile * TOKENS, count
    if order is not None:
        e = tl.arange(0, SPAN)
        lows, highs = tl.load(starts + e, e < EXPERTS, 0), tl.load(starts + e + 1, e < EXPERTS, 0)
        tiles = (highs - lows + TOKENS - 1) // TOKENS
        within = tile - (tl.cumsum(tiles, 0) - tiles)
        is_own = (within >= 0) & (within < tiles)
        expert, end = tl.sum(tl.where(is_own, e, 0), 0), tl.sum(tl.where(is_own, highs, 0), 0)
        begin = tl.sum(tl.where(is_own, lows + within * TOKENS, 0), 0)
    if begin < end:
        place, row = begin + tl.arange(0, TOKENS), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
        visit = tl.minimum(place, end - 1)
        if order is not None:
            visit = tl.load(order + visit).to(tl.int32)
        inputs, sums = x + (visit // SHARE).to(tl.int64)[:, None] * cols, tl.zeros((TOKENS, ROWS), tl.float32)
        stored_row = expert * rows + tl.minimum(row, rows - 1)
        for first in range(0, cols, 16):
            k = first + tl.arange(0, 16)[None, :]
            weights = tile_weights(
                panels, panel_bytes, stored_row, first, cols, codebook, BITS, ZERO, HEADER, RUN, BF16, SUPER, FACTORS,
                ROWS, 16,
            )  # fmt: skip
            given, weights = tl.load(inputs + k, k < cols, 0.0), tl.trans(weights)
            if x.dtype.element_ty == tl.float16:
                sums = tl.dot(given, weights.to(tl.float16), sums)
            elif x.dtype.element_ty == tl.bfloat16:  # TF32 holds a bfloat16 exactly.
                sums = tl.dot(given.to(tl.float32), weights, sums)
            else:
                sums = tl.dot(given, weights, sums, input_precision="ieee")
        store(
            y + visit.to(tl.int64)[:, None] * rows + row[None, :], sums, (place < end)[:, None] & (row < rows)[None, :]
        )


@triton.jit
def _decode(
    out: tl.tensor, panels: tl.tensor, ids: tl.tensor, cols: tl.tensor, panel_bytes: tl.tensor, codebook: tl.tensor,
    BITS: tl.constexpr, ZERO: tl.constexpr, HEADER: tl.constexpr, RUN: tl.constexpr, BF16: tl.constexpr,
    SUPER: tl.constexpr, FACTORS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    place, first = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLS
    row, k = place, first + tl.arange(0, COLS)[None, :]
    if ids is not None:
        row = tl.load(ids + place).to(tl.int32)
    weights = tile_weights(
        panels, panel_bytes, row, first, cols, codebook, BITS, ZERO, HEADER, RUN, BF16, SUPER, FACTORS, ROWS, COLS
    )
    store(out + place.to(tl.int64)[:, None] * cols + k, weights, k < cols)


def gemv(format: Format, panels: Tensor, x: Tensor, experts: Tensor | None = None, stacked: int = 1) -> Tensor:
    """Multiplies a few tokens. With `experts`, the panels hold `stacked` matrices, and y has a row for each choice.

    Each row of x then serves the same number of consecutive choices.
    """
    count, each = len(x if experts is None else experts), len(panels) // stacked
    y, x = x.new_empty(count, each * PANEL), launcher.padded(x, 4)
    launcher.launch(
        _gemv, (each * count,), y, x, panels, experts, count, y.shape[1], x.shape[1],
        **format_arguments(format, panels), SHARE=count // len(x), QUADS=_QUADS, threads=512,
    )  # fmt: skip
    return y


def gemm(format: Format, panels: Tensor, x: Tensor, experts: Tensor | None = None, stacked: int = 1) -> Tensor:
    """Is `gemv` for more tokens, which share the decoding of each weight."""
    count, order, starts = len(x if experts is None else experts), None, None
    if experts is not None:
        by_expert, order = experts.sort()
        numbers = torch.arange(stacked + 1, dtype=experts.dtype, device=experts.device)
        starts = torch.searchsorted(by_expert, numbers, out_int32=True)
    y = x.new_empty(count, len(panels) // stacked * PANEL)
    tiles = triton.cdiv(count, _TILE_TOKENS) + min(stacked, count) - 1  # Each expert may leave one tile partly empty.
    launcher.launch(
        _gemm, (tiles, triton.cdiv(y.shape[1], _TILE_ROWS)), y, x.contiguous(), panels, order, starts, count,
        y.shape[1], x.shape[1], **format_arguments(format, panels), SHARE=count // len(x), EXPERTS=stacked,
        SPAN=triton.next_power_of_2(stacked), TOKENS=_TILE_TOKENS, ROWS=_TILE_ROWS, threads=512,
    )  # fmt: skip
    return y


def _decoded(format: Format, panels: Tensor, ids: Tensor | None, out: Tensor, at_once: int) -> Tensor:
    cols = out.shape[1]
    launcher.launch(
        _decode, (len(out) // at_once, triton.cdiv(cols, _COLS)), out, panels, ids, cols,
        **format_arguments(format, panels), ROWS=at_once, COLS=_COLS, threads=256,
    )  # fmt: skip
    return out


def dequantize(format: Format, panels: Tensor, cols: int, dtype: torch.dtype) -> Tensor:
    return _decoded(format, panels, None, panels.new_empty(len(panels) * PANEL, cols, dtype=dtype), PANEL)


def lookup(format: Format, panels: Tensor, ids: Tensor, cols: int, dtype: torch.dtype) -> Tensor:
    """Decodes the rows `ids`, which must be flat, contiguous and inside the table."""
    return _decoded(format, panels, ids, panels.new_empty(len(ids), cols, dtype=dtype), 1)
