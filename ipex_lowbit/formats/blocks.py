"""Formats in which weight = codebook[code] * scale (+ minimum), with fp16 scales for each block of a row."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..torch_internals import TRACER_TENSORS
from .base import BLOCK, PANEL, Format, TooLarge, pick_rows
from .planes import pack_codes, unpack_codes
from .search import Search, inverse


class Codes(NamedTuple):
    """Holds a matrix's codes and scales in no particular layout, for lossless repacking and file conversion."""

    codes: Tensor  # uint8 [rows, blocks, 32]
    scales: Tensor  # [rows, blocks]
    minimums: Tensor | None = None


class BlockFormat(Format):
    """Stores a block as [16 scales][16 minimums, if any][codes]."""

    def __init__(
        self,
        name: str,
        values: Sequence[float],
        search: Search | None,
        *,
        minimum: bool = False,
        run: int = 4,
        version: int = 1,
    ) -> None:
        self.name, self.search, self.has_minimum, self.run, self.version = name, search, minimum, run, version
        self.code_bits = (len(values) - 1).bit_length()
        self.header = 2 * PANEL * (1 + minimum)
        self.block_bytes = self.header + PANEL * BLOCK * self.code_bits // 8
        self.codebook = torch.tensor(values, dtype=torch.float32, device="cpu")
        self._codebooks, self._listed = {self.codebook.device: self.codebook}, list(values)
        # `first` maps each distinct finite value to its first code. `_ordered_codes` sorts those codes by value.
        first = {value: code for code, value in reversed(list(enumerate(values))) if abs(value) < float("inf")}
        self._ordered_codes = torch.tensor([first[value] for value in sorted(first)], device="cpu")

    def codebook_on(self, device: torch.device) -> Tensor:
        if device not in self._codebooks:
            self._codebooks[device] = self.codebook.to(device)
        return self._codebooks[device]

    def values(self, codes: Tensor) -> Tensor:
        if isinstance(codes, TRACER_TENSORS):  # A tracer takes no real tensor that it has not seen made.
            return torch.tensor(self._listed, dtype=torch.float32, device=codes.device)[codes.int()]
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
        return torch.cat([header, pack_codes(matrix.codes, self.code_bits, self.run)], -1).flatten(1)

    def unpack(self, panels: Tensor, ids: Tensor | None = None) -> Codes:
        blocks = panels.unflatten(1, (-1, self.block_bytes))
        fp16_fields = blocks[..., : self.header].view(torch.float16).split(PANEL, -1)
        codes = unpack_codes(blocks[..., self.header :], ids, self.code_bits, self.run)
        return Codes(codes, *(pick_rows(part.transpose(1, 2), ids) for part in fp16_fields))


class TableFormat(BlockFormat):
    """Its values are whole numbers that rise with their codes. A tie goes to the lower one, as in the native core."""

    def nearest_codes(self, x: Tensor) -> Tensor:
        values = self.codebook_on(x.device)
        return torch.bucketize(x, (values[1:] + values[:-1]) / 2).to(torch.uint8)
