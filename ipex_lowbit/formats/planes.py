"""Lays out the codes of a block in planes of 64 bytes, which interleave the 16 rows, `run` columns each."""

import torch
from torch import Tensor

from .base import PANEL, pick_rows


def _pack_fields(fields: Tensor, bits: int) -> Tensor:
    """Packs neighbours along the second-last dimension into bytes, the first in the lowest bits."""
    parts = fields.unflatten(-2, (-1, 8 // bits)).unbind(-2)
    packed = parts[0]
    for index, part in enumerate(parts[1:], 1):
        packed = packed | (part << index * bits)
    return packed


def _unpack_fields(packed: Tensor, bits: int) -> Tensor:
    return torch.stack([(packed >> at) & (2**bits - 1) for at in range(0, 8, bits)], -2).flatten(-3, -2)


def low_bits(bits: int) -> int:
    """Returns how many of a code's bits lie in the first planes. The others follow in planes of their own."""
    return 4 if bits >= 4 else 2


def pack_codes(codes: Tensor, bits: int, run: int = 4) -> Tensor:
    """Packs [rows, blocks, 32] into [panels, blocks, bytes]."""
    planes, low = codes.unflatten(2, (-1, run)), low_bits(bits)
    if bits < 8:
        high = [_pack_fields(planes >> low, bits - low)] if bits > low else []
        planes = torch.cat([_pack_fields(planes & 2**low - 1, low), *high], -2)
    return planes.unflatten(0, (-1, PANEL)).permute(0, 2, 3, 1, 4).flatten(2)


def unpack_codes(stored: Tensor, ids: Tensor | None, bits: int, run: int = 4) -> Tensor:
    """Undoes `pack_codes`, for all rows or for those in `ids`."""
    planes, low = pick_rows(stored.unflatten(2, (-1, PANEL, run)).permute(0, 3, 1, 2, 4), ids), low_bits(bits)
    if bits == 8:
        return planes.flatten(2)
    codes = _unpack_fields(planes[..., :low, :], low)
    if bits > low:
        codes = codes | (_unpack_fields(planes[..., low:, :], bits - low) << low)
    return codes.flatten(2)
