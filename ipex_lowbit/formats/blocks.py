"""Formats in which weight = codebook[code] * scale (+ minimum), with fp16 scales for each block of a row."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .base import BLOCK, PANEL, Format, TooLarge, pick_rows
from .search import Search, inverse


class Codes(NamedTuple):
    """Holds a matrix's codes and scales in no particular layout, for lossless repacking and file conversion."""

    codes: Tensor  # uint8 [rows, blocks, 32]
    scales: Tensor  # [rows, blocks]
    minimums: Tensor | None = None


def _pack_fields(fields: Tensor, bits: int) -> Tensor:
    """Packs neighbours along the second-last dimension into bytes, the first in the lowest bits."""
    parts = fields.unflatten(-2, (-1, 8 // bits)).unbind(-2)
    packed = parts[0]
    for index, part in enumerate(parts[1:], 1):
        packed = packed | (part << index * bits)
    return packed


def _unpack_fields(packed: Tensor, bits: int) -> Tensor:
    return torch.stack([(packed >> at) & (2**bits - 1) for at in range(0, 8, bits)], -2).flatten(-3, -2)


class BlockFormat(Format):
    """Stores a block as [16 scales][16 minimums, if any][codes]. The codes interleave the rows, `run` columns each."""

    def __init__(
        self, name: str, values: Sequence[float], search: Search | None, *, minimum: bool = False, run: int = 4
    ) -> None:
        self.name, self.search, self.has_minimum, self.run = name, search, minimum, run
        self.code_bits = (len(values) - 1).bit_length()
        self.header = 2 * PANEL * (1 + minimum)
        self.block_bytes = self.header + PANEL * BLOCK * self.code_bits // 8
        self.codebook = torch.tensor(values, dtype=torch.float32, device="cpu")
        self._codebooks = {self.codebook.device: self.codebook}
        # `first` maps each distinct finite value to its first code. `_ordered_codes` sorts those codes by value.
        first = {value: code for code, value in reversed(list(enumerate(values))) if abs(value) < float("inf")}
        self._ordered_codes = torch.tensor([first[value] for value in sorted(first)], device="cpu")

    def codebook_on(self, device: torch.device) -> Tensor:
        if device not in self._codebooks:
            self._codebooks[device] = self.codebook.to(device)
        return self._codebooks[device]

    def values(self, codes: Tensor) -> Tensor:
        return self.codebook_on(codes.device)[codes.int()]

    def nearest_codes(self, x: Tensor) -> Tensor:
        """Returns the code of the nearest value.

        Ties go to an even number of steps from zero, as in the native core.
        """
        codes = self._ordered_codes.to(x.device)
        values = self.values(codes)
        middles = (values[1:] + values[:-1]) / 2
        upper_is_even = (torch.arange(1, len(values), device=x.device) - (values < 0).sum()) % 2 == 0
        bounds = torch.where(upper_is_even, middles.nextafter(values[:-1]), middles)
        return codes.to(torch.uint8)[torch.bucketize(x, bounds)]

    def choose(self, blocks: Tensor, importance: Tensor) -> Codes:
        """Chooses codes and scales for weights of shape [rows, blocks, 32]."""
        assert self.search is not None
        fit = self.search.fit(blocks, importance, lambda x: self.values(self.nearest_codes(x)), self.has_minimum)
        scales, minimums = (each.half() for each in fit)
        codes = self.nearest_codes((blocks - minimums) * inverse(scales.float()))
        return Codes(codes, scales[..., 0], minimums[..., 0] if self.has_minimum else None)

    def encode(self, weights: Tensor, importance: Tensor) -> Tensor:
        chosen = self.choose(weights.unflatten(1, (-1, BLOCK)), importance.view(-1, BLOCK))
        if not all(part.isfinite().all() for part in chosen[1:] if part is not None):
            raise TooLarge(self.name)
        return self.pack(chosen)

    def decode(self, panels: Tensor, ids: Tensor | None = None) -> Tensor:
        return self.weights(self.unpack(panels, ids))

    def weights(self, matrix: Codes) -> Tensor:
        codes, scales, minimums = matrix
        weights = self.values(codes).mul_(scales[..., None])
        return (weights if minimums is None else weights.add_(minimums[..., None])).flatten(1)

    def pack(self, matrix: Codes) -> Tensor:
        """Packs codes, whose rows must fill whole panels, into [panels, bytes]."""
        fp16_fields = [part.unflatten(0, (-1, PANEL)).transpose(1, 2) for part in matrix[1:] if part is not None]
        header = torch.cat(fp16_fields, -1).contiguous().view(torch.uint8)
        return torch.cat([header, self._pack_codes(matrix.codes)], -1).flatten(1)

    def unpack(self, panels: Tensor, ids: Tensor | None = None) -> Codes:
        blocks = panels.unflatten(1, (-1, self.block_bytes))
        fp16_fields = blocks[..., : self.header].view(torch.float16).split(PANEL, -1)
        codes = self._unpack_codes(blocks[..., self.header :], ids)
        return Codes(codes, *(pick_rows(part.transpose(1, 2), ids) for part in fp16_fields))

    def _pack_codes(self, codes: Tensor) -> Tensor:
        planes = codes.unflatten(2, (-1, self.run))
        if self.code_bits < 8:
            high = [_pack_fields(planes >> 4, self.code_bits - 4)] if self.code_bits > 4 else []
            planes = torch.cat([_pack_fields(planes & 15, 4), *high], -2)
        return planes.unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1, 4).flatten(2)

    def _unpack_codes(self, stored: Tensor, ids: Tensor | None) -> Tensor:
        planes = pick_rows(stored.unflatten(2, (-1, PANEL, self.run)).permute(0, 3, 1, 2, 4), ids)
        if self.code_bits == 8:
            return planes.flatten(2)
        codes = _unpack_fields(planes[..., :4, :], 4)
        if self.code_bits > 4:
            codes = codes | (_unpack_fields(planes[..., 4:, :], self.code_bits - 4) << 4)
        return codes.flatten(2)
