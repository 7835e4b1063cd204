"""Triton kernels that decode any block format from its stored panels, for a GEMV, a stock matmul or a row lookup.

They give a rotated format's weights as they are stored, and the caller rotates the inputs to match.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....formats import PANEL, BlockFormat, Format, KQuantFormat
from . import launcher
from .rows import bf16_at, fp16_at

_COLS = 128


@triton.jit
def _weights(
    panel: tl.tensor, codebook: tl.tensor, lanes: tl.tensor, k: tl.tensor, cols: tl.tensor,
    BITS: tl.constexpr, HEADER: tl.constexpr, RUN: tl.constexpr, BF16: tl.constexpr, SUPER: tl.constexpr,
    FACTORS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Decodes the rows `lanes` and columns `k` of a panel. Columns past the last one are zero.

    A block starts with HEADER bytes. A K-quant's panel starts with SUPER bytes for each superblock, and a rotated
    one with FACTORS bytes.
    """
    lane, inside = lanes[:, None], (k < cols)[None, :]
    k = tl.where(inside, k[None, :], 0)
    block, column = panel + FACTORS + (cols + 255) // 256 * SUPER + k // 32 * (HEADER + 64 * BITS), k % 32
    if BITS == 16:
        at = block + 32 * column + 2 * lane
        values = bf16_at(at) if BF16 else fp16_at(at)
    else:
        group, at = column // RUN, block + HEADER + RUN * lane + column % RUN
        if BITS == 8:
            code = tl.load(at + 16 * RUN * group).to(tl.int32)
        else:
            LOW: tl.constexpr = 4 if BITS >= 4 else 2
            code = (tl.load(at + 64 * (group * LOW // 8)).to(tl.int32) >> (group * LOW % 8)) & ((1 << LOW) - 1)
            if BITS > LOW:
                bit = group * (BITS - LOW)
                high = tl.load(at + 64 * (LOW + bit // 8)).to(tl.int32) >> (bit % 8)
                code |= (high & ((1 << (BITS - LOW)) - 1)) << LOW
        if SUPER:
            factors = panel + k // 256 * SUPER + 2 * lane
            whole = tl.load(block + column // 16 * 16 + lane).to(tl.int32)
            if SUPER == 64:
                values = fp16_at(factors) * (whole & 15) * code - fp16_at(factors + 32) * (whole >> 4)
            else:
                values = fp16_at(factors) * ((whole ^ 128) - 128) * (code - (1 << (BITS - 1)))
        elif FACTORS:
            byte = tl.load(block + lane).to(tl.int32)
            scale = ((byte & 128) << 8 | (byte & 127) << 6).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
            # A factor is a power of two, so its upper half is all of it.
            values = tl.load(codebook + code) * scale * bf16_at(panel + 4 * lane + 2)
        elif HEADER == 16:
            power = tl.maximum(tl.load(block + lane).to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
            values = tl.load(codebook + code) * power
        else:
            values = tl.load(codebook + code) * fp16_at(block + 2 * lane)
            if HEADER == 64:
                values += fp16_at(block + 32 + 2 * lane)
    return tl.where(inside, values, 0.0)


@triton.jit
def _gemv(
    panels: tl.tensor, codebook: tl.tensor, x: tl.tensor, y: tl.tensor, panel_bytes: tl.tensor, cols: tl.tensor,
    BITS: tl.constexpr, HEADER: tl.constexpr, RUN: tl.constexpr, BF16: tl.constexpr, SUPER: tl.constexpr,
    FACTORS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    token, index = tl.program_id(1), tl.program_id(0).to(tl.int64)
    sums = tl.zeros((16, COLS), tl.float32)
    for first in range(0, cols, COLS):
        k = first + tl.arange(0, COLS)
        inputs = tl.load(x + token * cols + k, k < cols, 0.0).to(tl.float32)
        weights = _weights(
            panels + index * panel_bytes, codebook, tl.arange(0, 16), k, cols, BITS, HEADER, RUN, BF16, SUPER, FACTORS
        )
        sums += weights * inputs[None, :]
    tl.store(y + (token * tl.num_programs(0) + index) * 16 + tl.arange(0, 16), tl.sum(sums, 1))


@triton.jit
def _dequantize(
    panels: tl.tensor, codebook: tl.tensor, out: tl.tensor, panel_bytes: tl.tensor, cols: tl.tensor,
    BITS: tl.constexpr, HEADER: tl.constexpr, RUN: tl.constexpr, BF16: tl.constexpr, SUPER: tl.constexpr,
    FACTORS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    index, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLS + tl.arange(0, COLS)
    weights = _weights(
        panels + index * panel_bytes, codebook, tl.arange(0, 16), k, cols, BITS, HEADER, RUN, BF16, SUPER, FACTORS
    )
    tl.store(out + (index * 16 + tl.arange(0, 16))[:, None] * cols + k[None, :], weights, (k < cols)[None, :])


@triton.jit
def _lookup(
    panels: tl.tensor, codebook: tl.tensor, ids: tl.tensor, out: tl.tensor, panel_bytes: tl.tensor, cols: tl.tensor,
    BITS: tl.constexpr, HEADER: tl.constexpr, RUN: tl.constexpr, BF16: tl.constexpr, SUPER: tl.constexpr,
    FACTORS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    token, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLS + tl.arange(0, COLS)
    row = tl.load(ids + token).to(tl.int64)
    lanes = row % 16 + tl.arange(0, 1)
    weights = _weights(
        panels + row // 16 * panel_bytes, codebook, lanes, k, cols, BITS, HEADER, RUN, BF16, SUPER, FACTORS
    )
    tl.store(out + token * cols + k[None, :], weights, (k < cols)[None, :])


def _layout(format: Format, panels: Tensor) -> tuple[Tensor, dict[str, int]]:
    constants = {
        "BITS": format.code_bits,
        "HEADER": 0,
        "RUN": 1,
        "BF16": format.name == "bf16",
        "SUPER": 0,
        "FACTORS": format.panel_header,
        "COLS": _COLS,
    }
    if isinstance(format, KQuantFormat):
        return panels, constants | {"HEADER": format.header, "RUN": 4, "SUPER": format.super_bytes}
    if isinstance(format, BlockFormat):
        return format.codebook_on(panels.device), constants | {"HEADER": format.header, "RUN": format.run}
    return panels, constants


def gemv(format: Format, panels: Tensor, x: Tensor) -> Tensor:
    y, (codebook, constants) = x.new_empty(len(x), len(panels) * PANEL), _layout(format, panels)
    launcher.launch(_gemv, (len(panels), len(x)), panels, codebook, x, y, panels.shape[1], x.shape[1], **constants)
    return y


def dequantize(format: Format, panels: Tensor, cols: int, dtype: torch.dtype) -> Tensor:
    out, (codebook, constants) = panels.new_empty(len(panels) * PANEL, cols, dtype=dtype), _layout(format, panels)
    launcher.launch(
        _dequantize, (len(panels), triton.cdiv(cols, _COLS)), panels, codebook, out, panels.shape[1], cols, **constants
    )
    return out


def lookup(format: Format, panels: Tensor, ids: Tensor, cols: int, dtype: torch.dtype) -> Tensor:
    """Decodes the rows `ids`, which must be flat, contiguous and inside the table."""
    out, (codebook, constants) = panels.new_empty(len(ids), cols, dtype=dtype), _layout(format, panels)
    grid = (len(ids), triton.cdiv(cols, _COLS))
    launcher.launch(_lookup, grid, panels, codebook, ids, out, panels.shape[1], cols, **constants)
    return out
