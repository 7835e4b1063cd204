"""Formats that hold GGUF's K-quants with a scale for each 16 weights, at nearly their own size.

Such a scale is a small whole number times an fp16 factor, which a superblock of 256 weights shares.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import BLOCK, PANEL, Format, TooLarge, ceil_div, pick_rows
from .planes import pack_codes, unpack_codes
from .search import Search, inverse

SUPERBLOCK = 256
_HALF = BLOCK // 2
_HALVES = SUPERBLOCK // _HALF


class SuperCodes(NamedTuple):
    codes: Tensor  # uint8 [rows, blocks, 32]
    # uint8 [rows, blocks, 2]: a signed multiplier, or a nibble for the scale below a nibble for the negated minimum.
    multipliers: Tensor
    factors: Tensor  # fp16 [rows, superblocks, 1 or 2]: the scales' factor, and then that of any minimums.


def _factored(values: Tensor, least: int, most: int) -> tuple[Tensor, Tensor]:
    """Rounds [rows, halves] to whole numbers in a range, times one fp16 factor for each superblock."""
    groups = F.pad(values, (0, -values.shape[1] % _HALVES)).unflatten(1, (-1, _HALVES))
    factors = (groups.gather(2, groups.abs().argmax(2, keepdim=True)) / most).half()
    whole = (groups * inverse(factors.float())).round().clamp(least, most)
    return whole.flatten(1)[:, : values.shape[1]].int(), factors


class KQuantFormat(Format):
    """Stores a panel as its superblocks' factors and then its blocks, and a block as [2 x 16 multipliers][codes]."""

    version, has_native_quantizer = 3, False
    header = 2 * PANEL

    def __init__(self, name: str, bits: int, minimum: bool = False) -> None:
        self.name, self.code_bits, self.has_minimum = name, bits, minimum
        self.zero = 0 if minimum else 2 ** (bits - 1)
        self.super_bytes = 2 * PANEL * (1 + minimum)
        self.block_bytes = self.header + PANEL * BLOCK * bits // 8
        step = 0.32 / 2**bits
        self.search = Search(peak=2**bits - 1 if minimum else -self.zero, first=1 - 6 * step, step=step)

    @property
    def bits_per_weight(self) -> float:
        return super().bits_per_weight + self.super_bytes * 8 / (PANEL * SUPERBLOCK)

    def panel_bytes(self, cols: int) -> int:
        return ceil_div(cols, SUPERBLOCK) * self.super_bytes + super().panel_bytes(cols)

    def header_bytes(self, panel_bytes: int) -> int:
        """Returns how many of a panel's bytes are its factors."""
        return ceil_div(panel_bytes, self.super_bytes + SUPERBLOCK // BLOCK * self.block_bytes) * self.super_bytes

    def _nearest(self, x: Tensor) -> Tensor:
        return x.round().clamp(-self.zero, 2**self.code_bits - 1 - self.zero)

    def _scales(self, multipliers: Tensor, factors: Tensor) -> tuple[Tensor, Tensor | float]:
        """Returns the scales and the minimums as [rows, halves, 1]."""
        whole = multipliers.flatten(1)[..., None]
        spread = factors.float().repeat_interleave(_HALVES, 1)[:, : whole.shape[1]]
        if self.has_minimum:
            return spread[..., :1] * (whole & 15), -spread[..., 1:] * (whole >> 4)
        return spread * whole.view(torch.int8), 0.0

    def encode(self, weights: Tensor, importance: Tensor) -> Tensor:
        halves = weights.unflatten(1, (-1, _HALF))
        scales, minimums = self.search.fit(halves, importance.view(-1, _HALF), self._nearest, self.has_minimum)
        whole, factors = _factored(scales[..., 0], *((0, 15) if self.has_minimum else (-127, 127)))
        if self.has_minimum:
            high, second = _factored(-minimums[..., 0], 0, 15)
            whole, factors = whole | high << 4, torch.cat([factors, second], 2)
        if not factors.isfinite().all():
            raise TooLarge(self.name)
        multipliers = whole.to(torch.uint8).unflatten(1, (-1, 2))
        scales, offsets = self._scales(multipliers, factors)
        codes = (self._nearest((halves - offsets) * inverse(scales)) + self.zero).to(torch.uint8)
        return self.pack(SuperCodes(codes.view(len(weights), -1, BLOCK), multipliers, factors))

    def decode(self, panels: Tensor, ids: Tensor | None = None) -> Tensor:
        return self.weights(self.unpack(panels, ids))

    def weights(self, matrix: SuperCodes) -> Tensor:
        scales, minimums = self._scales(matrix.multipliers, matrix.factors)
        values = matrix.codes.flatten(1).unflatten(1, (-1, _HALF)).float()
        return values.sub_(self.zero).mul_(scales).add_(minimums).flatten(1)

    def pack(self, matrix: SuperCodes) -> Tensor:
        """Packs codes, whose rows must fill whole panels, into [panels, bytes]."""
        multipliers, factors = (each.unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1) for each in matrix[1:])
        blocks = torch.cat([multipliers.flatten(2), pack_codes(matrix.codes, self.code_bits)], -1)
        return torch.cat([factors.flatten(1).contiguous().view(torch.uint8), blocks.flatten(1)], 1)

    def unpack(self, panels: Tensor, ids: Tensor | None = None) -> SuperCodes:
        size = self.header_bytes(panels.shape[1])
        factors = panels[:, :size].view(torch.float16).unflatten(1, (-1, 1 + self.has_minimum, PANEL))
        blocks = panels[:, size:].unflatten(1, (-1, self.block_bytes))
        fields = blocks[..., : self.header].unflatten(2, (2, PANEL)), factors
        codes = unpack_codes(blocks[..., self.header :], ids, self.code_bits)
        return SuperCodes(codes, *(pick_rows(each.permute(0, 3, 1, 2), ids) for each in fields))


Q6_K = KQuantFormat("q6_k", 6)
Q3_K = KQuantFormat("q3_k", 3)
Q2_K = KQuantFormat("q2_k", 2, minimum=True)
