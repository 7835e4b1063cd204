"""One launch for a few tokens on the layouts of ../onednn.py, where the stock op would need several around it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import launcher
from .numbers import load, nearest_integer, store

_WORDS, _COLS = 64, 128


@triton.jit
def _nibble_words(
    data: tl.tensor, scales: tl.tensor, centres: tl.tensor, rows: tl.tensor, row: tl.tensor, word: tl.tensor,
    cols: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Returns words of eight codes, and the scale and the offset that make weights of those codes."""
    words = (cols + 31) // 32 * 4
    at = (tl.minimum(word, words - 1) // 4).to(tl.int64) * rows + row
    scale = tl.load(scales + at).to(tl.float32)
    offset = -8 * scale
    if centres is not None:
        offset += tl.load(centres + at).to(tl.float32)
    return tl.load(data + row.to(tl.int64) * words + word, word < words, 0), scale, offset


@triton.jit(do_not_specialize=["tokens"])
def _int4_gemv(
    y: tl.tensor, x: tl.tensor, data: tl.tensor, scales: tl.tensor, centres: tl.tensor, rows: tl.tensor,
    first_row: tl.tensor, outputs: tl.tensor, tokens: tl.tensor, cols: tl.tensor, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    token, output = (tl.program_id(0) % tokens).to(tl.int64), tl.program_id(0) // tokens * 16 + tl.arange(0, 16)
    sums = tl.zeros((16, WORDS), tl.float32)
    for first in range(0, cols, 8 * WORDS):
        word = first // 8 + tl.arange(0, WORDS)[None, :]
        codes, scale, offset = _nibble_words(data, scales, centres, rows, (first_row + output)[:, None], word, cols)
        at = x + token * cols + tl.minimum(8 * word, cols - 8)
        products = tl.zeros((16, WORDS), tl.float32)
        for nibble in tl.static_range(8):
            weights = ((codes >> (4 * nibble)) & 15).to(tl.float32) * scale + offset
            products += weights * tl.load(at + nibble).to(tl.float32)
        sums += tl.where(8 * word < cols, products, 0.0)
    store(y + token * outputs + output, tl.sum(sums, 1), output < outputs)


@triton.jit
def _int4_lookup(
    out: tl.tensor, ids: tl.tensor, data: tl.tensor, scales: tl.tensor, centres: tl.tensor, rows: tl.tensor,
    first_row: tl.tensor, cols: tl.tensor, COLS: tl.constexpr,
) -> None:  # fmt: skip
    token, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLS + tl.arange(0, COLS)
    codes, scale, offset = _nibble_words(data, scales, centres, rows, first_row + tl.load(ids + token), k // 8, cols)
    store(out + token * cols + k, ((codes >> (k % 8 * 4)) & 15).to(tl.float32) * scale + offset, k < cols)


@triton.jit(do_not_specialize=["tokens"])
def _int8_gemv(
    y: tl.tensor, x: tl.tensor, data: tl.tensor, scales: tl.tensor, input_scale: tl.tensor, static_scale: tl.tensor,
    outputs: tl.tensor, tokens: tl.tensor, cols: tl.tensor, COLS: tl.constexpr,
) -> None:  # fmt: skip
    token, output = (tl.program_id(0) % tokens).to(tl.int64), tl.program_id(0) // tokens * 16 + tl.arange(0, 16)
    step = tl.load(static_scale)
    if step == 0:
        peaks = tl.zeros((COLS,), tl.float32)
        for first in range(0, cols, COLS):
            j = first + tl.arange(0, COLS)
            peaks = tl.maximum(peaks, tl.abs(load(x + token * cols + j, j < cols) * load(input_scale + j, j < cols)))
        step = tl.max(peaks, 0) / 127
    gain, sums = 1 / tl.where(step == 0, 1.0, step), tl.zeros((16, COLS), tl.int32)
    row, taint = data + output.to(tl.int64)[:, None] * ((cols + 31) // 32 * 32), tl.zeros((COLS,), tl.int32)
    for first in range(0, cols, COLS):
        k = first + tl.arange(0, COLS)
        scaled = load(x + token * cols + k, k < cols) * load(input_scale + k, k < cols) * gain
        taint |= ((scaled.to(tl.int32, bitcast=True) & 0x7FFFFFFF) > 0x7F800000).to(tl.int32)
        codes = nearest_integer(tl.minimum(tl.maximum(scaled, -127.0), 127.0))
        sums += tl.load(row + k[None, :], (k < cols)[None, :], 0).to(tl.int32) * codes[None, :]
    step = tl.where(tl.max(taint, 0) > 0, float("nan"), step)  # Whole numbers would hide a NaN among the inputs.
    store(
        y + token * outputs + output, tl.sum(sums, 1).to(tl.float32) * step * tl.load(scales + output), output < outputs
    )


def int4_gemv(x: Tensor, data: Tensor, scales: Tensor, centres: Tensor | None, rows: slice) -> Tensor:
    y, x = x.new_empty(len(x), rows.stop - rows.start), launcher.padded(x, 8)
    launcher.launch(
        _int4_gemv, (y.numel() // 16,), y, x, data, scales, centres, len(data), rows.start, y.shape[1],
        *x.shape, WORDS=_WORDS, threads=512,
    )  # fmt: skip
    return y


def int4_lookup(
    ids: Tensor, data: Tensor, scales: Tensor, centres: Tensor | None, first_row: int, cols: int, dtype: torch.dtype
) -> Tensor:
    out = data.new_empty(len(ids), cols, dtype=dtype)
    grid = (len(ids), triton.cdiv(cols, _COLS))
    launcher.launch(_int4_lookup, grid, out, ids, data, scales, centres, len(data), first_row, cols, COLS=_COLS)
    return out


def int8_gemv(x: Tensor, data: Tensor, scales: Tensor, input_scale: Tensor, static_scale: Tensor) -> Tensor:
    """Rounds the tokens as w8a8 does, and multiplies them."""
    y = x.new_empty(len(x), len(data))
    launcher.launch(
        _int8_gemv, (y.numel() // 16,), y, x.contiguous(), data, scales, input_scale, static_scale, len(data), *x.shape,
        COLS=_COLS, threads=512,
    )  # fmt: skip
    return y
