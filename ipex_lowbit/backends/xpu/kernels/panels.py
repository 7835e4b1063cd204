"""Decodes any block format from its stored panels. A rotated format's weights come out as they are stored.

The unit is a quad: four columns of one row, whose codes lie in one 32-bit word, so that one load serves them all.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ....formats import BlockFormat, Format, KQuantFormat
from .numbers import bf16_at, fp16_at


def format_arguments(format: Format, panels: Tensor) -> dict[str, Any]:
    """A block starts with HEADER bytes. A panel starts with FACTORS bytes, or with SUPER for each superblock."""
    zero = getattr(format, "zero", None)
    needs_table = isinstance(format, BlockFormat) and zero is None
    return {
        "panel_bytes": panels.shape[1],
        "codebook": format.codebook_on(panels.device) if isinstance(format, BlockFormat) and needs_table else None,
        "BITS": format.code_bits,
        "ZERO": zero or 0,
        "HEADER": getattr(format, "header", 0),
        "RUN": getattr(format, "run", 4),
        "BF16": format.name == "bf16",
        "SUPER": format.super_bytes if isinstance(format, KQuantFormat) else 0,
        "FACTORS": format.panel_header,
    }


@triton.jit
def _word_at(at: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(tl.int32)) + lane)


@triton.jit
def _half_at(at: tl.tensor, lane: tl.tensor, BF16: tl.constexpr) -> tl.tensor:
    return bf16_at(at, lane) if BF16 else fp16_at(at, lane)


@triton.jit
def _codes(planes: tl.tensor, lane: tl.tensor, group: tl.tensor, BITS: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """Returns the four codes of a quad in the four bytes of a word."""
    if RUN == 1:
        at = planes + 64 * group + lane
        word = tl.load(at).to(tl.int32)
        for column in tl.static_range(1, 4):
            word |= tl.load(at + 16 * column).to(tl.int32) << (8 * column)
    elif BITS == 8:
        word = _word_at(planes + 64 * group, lane)
    else:
        LOW: tl.constexpr = 4 if BITS >= 4 else 2
        word = _word_at(planes + 64 * (group * LOW // 8), lane) >> (group * LOW % 8)
        word &= 0x01010101 * ((1 << LOW) - 1)
        if BITS > LOW:
            bit = group * (BITS - LOW)
            high = _word_at(planes + 64 * (LOW + bit // 8), lane) >> (bit % 8)
            word |= (high & (0x01010101 * ((1 << (BITS - LOW)) - 1))) << LOW
    return word


@triton.jit
def _value(word: tl.tensor, codebook: tl.tensor, COLUMN: tl.constexpr, ZERO: tl.constexpr) -> tl.tensor:
    code = (word >> (8 * COLUMN)) & 255
    return (code - ZERO).to(tl.float32) if codebook is None else tl.load(codebook + code)


@triton.jit
def quad_weights(
    panel: tl.tensor, lane: tl.tensor, quad: tl.tensor, cols: tl.tensor, codebook: tl.tensor,
    BITS: tl.constexpr, ZERO: tl.constexpr, HEADER: tl.constexpr, RUN: tl.constexpr, BF16: tl.constexpr,
    SUPER: tl.constexpr, FACTORS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns the four columns of each quad, in the rows `lane` of the panels. A quad past the end repeats the last."""
    quad = tl.minimum(quad, (cols - 1) // 4)
    block, group = panel + FACTORS + (cols + 255) // 256 * SUPER + quad // 8 * (HEADER + 64 * BITS), quad % 8
    if BITS == 16:
        at = block + 128 * group
        a, b = _half_at(at, lane, BF16), _half_at(at + 32, lane, BF16)
        c, d = _half_at(at + 64, lane, BF16), _half_at(at + 96, lane, BF16)
    else:
        word, minimum = _codes(block + HEADER, lane, group, BITS, RUN), 0.0
        if SUPER > 0:
            factors = panel + quad // 64 * SUPER
            whole = tl.load(block + group // 4 * 16 + lane).to(tl.int32)
            if SUPER == 64:
                scale, minimum = fp16_at(factors, lane) * (whole & 15), -fp16_at(factors + 32, lane) * (whole >> 4)
            else:
                scale = fp16_at(factors, lane) * ((whole ^ 128) - 128)
        elif FACTORS > 0:
            byte = tl.load(block + lane).to(tl.int32)
            scale = ((byte & 128) << 8 | (byte & 127) << 6).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
            scale *= _word_at(panel, lane).to(tl.float32, bitcast=True)
        elif HEADER == 16:
            scale = tl.maximum(tl.load(block + lane).to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
        else:
            scale = fp16_at(block, lane)
            if HEADER == 64:
                minimum = fp16_at(block + 32, lane)
        a, b = _value(word, codebook, 0, ZERO) * scale + minimum, _value(word, codebook, 1, ZERO) * scale + minimum
        c, d = _value(word, codebook, 2, ZERO) * scale + minimum, _value(word, codebook, 3, ZERO) * scale + minimum
    return a, b, c, d


@triton.jit
def tile_weights(
    panels: tl.tensor, panel_bytes: tl.tensor, row: tl.tensor, first: tl.tensor, cols: tl.tensor, codebook: tl.tensor,
    BITS: tl.constexpr, ZERO: tl.constexpr, HEADER: tl.constexpr, RUN: tl.constexpr, BF16: tl.constexpr,
    SUPER: tl.constexpr, FACTORS: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns [ROWS, COLS] weights of the given rows, from the column `first` on. Those past `cols` mean nothing."""
    panel, quad = panels + (row // 16).to(tl.int64) * panel_bytes, first // 4 + tl.arange(0, COLS // 4)
    a, b, c, d = quad_weights(
        panel[:, None],
        (row % 16)[:, None],
        quad[None, :],
        cols,
        codebook,
        BITS,
        ZERO,
        HEADER,
        RUN,
        BF16,
        SUPER,
        FACTORS,
    )
    return tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (ROWS, COLS))
