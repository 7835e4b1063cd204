"""Reads GGUF's 32-weight blocks, without loss, into the formats that hold the same values."""

import torch
from torch import Tensor

from .base import PANEL, NotFinite
from .blocks import BlockFormat, Codes
from .integers import ASYM_INT4, ASYM_INT5, SYM_INT4, SYM_INT5, SYM_INT8

SAME_VALUES: dict[str, BlockFormat] = {
    "Q4_0": SYM_INT4,
    "Q4_1": ASYM_INT4,
    "Q5_0": SYM_INT5,
    "Q5_1": ASYM_INT5,
    "Q8_0": SYM_INT8,
}


def _codes(format: BlockFormat, rows: Tensor) -> Codes:
    """Unpacks rows of GGUF blocks.

    A block is [scale][minimum, if any][32 fifth bits, if any][16 bytes], with codes 0-15 in the low nibbles and 16-31
    in the high ones. A Q8_0 block is [scale][32 int8].
    """
    blocks = rows.unflatten(1, (-1, format.block_bytes // PANEL))
    header = format.header // PANEL
    fp16_fields, codes = blocks[..., :header].view(torch.float16).unbind(-1), blocks[..., header:]
    if not all(each.isfinite().all() for each in fp16_fields):
        raise NotFinite
    if format.code_bits == 8:
        return Codes(codes ^ 128, *fp16_fields)
    nibbles = torch.cat([codes[..., -16:] & 15, codes[..., -16:] >> 4], -1)
    if format.code_bits == 5:
        nibbles |= ((codes[..., :4, None] >> torch.arange(8, dtype=torch.uint8)) & 1).flatten(-2) << 4
    return Codes(nibbles, *fp16_fields)


def from_gguf_rows(format: BlockFormat, rows: Tensor, cols: int) -> Tensor:
    """Returns the packed tensor for [rows, bytes] of GGUF blocks."""
    parts = (
        torch.cat([part, part.new_zeros(-len(part) % PANEL, part.shape[1])])
        for part in rows.split(format.rows_at_once(cols))
    )
    return format.from_panels(torch.cat([format.pack(_codes(format, part)) for part in parts]), len(rows), cols)
