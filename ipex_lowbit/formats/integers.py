"""Formats with evenly spaced values. Those with block scales match GGUF's Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0."""

import torch
from torch import Tensor

from .base import BLOCK, PANEL, pick_rows
from .blocks import BlockFormat, Codes
from .planes import pack_codes, unpack_codes
from .search import Search, inverse


class UniformFormat(BlockFormat):
    def __init__(self, name: str, bits: int, minimum: bool = False) -> None:
        self.zero = 0 if minimum else 2 ** (bits - 1)
        step = 0.32 / 2**bits  # The search steps by the same fraction of a code at any bit width.
        search = Search(peak=2**bits - 1 if minimum else -self.zero, first=1 - 6 * step, step=step)
        super().__init__(name, range(-self.zero, 2**bits - self.zero), search, minimum=minimum)

    def values(self, codes: Tensor) -> Tensor:
        return codes.float().sub_(self.zero)

    def nearest_codes(self, x: Tensor) -> Tensor:
        return (x.round() + self.zero).clamp_(0, 2**self.code_bits - 1).to(torch.uint8)


def _byte_codes(blocks: Tensor, scales: Tensor) -> Tensor:
    """Returns 8-bit codes, offset by 128. Ties round away from zero, as in GGUF's Q8_0."""
    x = blocks * inverse(scales)[..., None]
    return ((x + x.sign() * 0.49999997).trunc() + 128).to(torch.uint8)


class Int8Format(UniformFormat):
    def choose(self, blocks: Tensor, importance: Tensor) -> Codes:
        scales = blocks.abs().amax(-1) / 127
        return Codes(_byte_codes(blocks, scales), scales.half())


class RowInt8Format(UniformFormat):
    """Stores one float32 scale per row, at the start of each panel."""

    panel_header = 4 * PANEL
    scales_inputs = True

    def __init__(self, name: str) -> None:
        super().__init__(name, 8)
        self.header, self.block_bytes = 0, PANEL * BLOCK

    def choose(self, blocks: Tensor, importance: Tensor) -> Codes:
        scales = blocks.abs().amax((1, 2))[:, None] / 127
        return Codes(_byte_codes(blocks, scales), scales)

    def pack(self, matrix: Codes) -> Tensor:
        scales = matrix.scales.reshape(-1, PANEL).contiguous().view(torch.uint8)
        return torch.cat([scales, pack_codes(matrix.codes, 8).flatten(1)], 1)

    def unpack(self, panels: Tensor, ids: Tensor | None = None) -> Codes:
        codes = unpack_codes(panels[:, self.panel_header :].unflatten(1, (-1, self.block_bytes)), ids, 8)
        return Codes(codes, pick_rows(panels[:, : self.panel_header].view(torch.float32), ids)[:, None])


SYM_INT4 = UniformFormat("sym_int4", 4)
ASYM_INT4 = UniformFormat("asym_int4", 4, minimum=True)
SYM_INT5 = UniformFormat("sym_int5", 5)
ASYM_INT5 = UniformFormat("asym_int5", 5, minimum=True)
SYM_INT8 = Int8Format("sym_int8", 8)
W8A8 = RowInt8Format("w8a8")
