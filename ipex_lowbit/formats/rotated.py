"""Formats that rotate each block of 32 weights before they round it. csrc/kernels/feedback.h packs them natively.

A rotated block is close to Gaussian, whatever its outliers, and so are the inputs that are rotated to match.

The `importance` of these formats describes the inputs' second moments as diag(importance[0]) + V'V, where V is up to
`RANK` further rows. Each weight is rounded after it has made up for the errors before it, as far as those moments
allow. That is the rule of GPTQ (Frantar et al., 2023), and this form of the moments makes its cost linear in the width.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import BLOCK, PANEL, TooLarge, pick_rows
from .blocks import Codes, TableFormat
from .planes import pack_codes, unpack_codes
from .search import inverse

RANK = 32
_DAMPING = 0.01  # This share of a block's mean moment is added to each, which bounds what a weight makes up for.


def rotate(x: Tensor) -> Tensor:
    """Pads the last dimension to whole blocks, and rotates each. The rotation is its own inverse."""
    blocks = (F.pad(x, (0, -x.shape[-1] % BLOCK)) if x.shape[-1] % BLOCK else x).unflatten(-1, (-1, BLOCK))
    # Sums and differences, unlike a matmul, keep their precision under autocast and TF32.
    for _ in range(BLOCK.bit_length() - 1):
        even, odd = blocks[..., ::2], blocks[..., 1::2]
        blocks = torch.cat([even + odd, even - odd], -1)
    return blocks.flatten(-2) * BLOCK**-0.5


def feedback_table(importance: Tensor | None, cols: int) -> Tensor:
    """Returns a `Feedback` of csrc/kernels/feedback.h for each block, as [blocks, 1 + 32 + 2 * RANK, 32]."""
    moments = torch.ones(cols, device="cpu") if importance is None else importance.cpu()
    moments = F.pad(torch.atleast_2d(moments).double(), (0, -moments.shape[-1] % BLOCK))
    unit = moments[0].mean().clamp_min(1e-300)
    variances = (moments[0] / unit).view(-1, BLOCK)
    variances = variances + _DAMPING * variances.mean(1, keepdim=True) + 1e-9
    own = rotate(rotate(variances.diag_embed()).mT)
    directions = F.pad(rotate(moments[1:] / unit.sqrt()), (0, 0, 0, RANK + 1 - len(moments)))
    directions = directions.unflatten(1, (-1, BLOCK)).transpose(0, 1)
    # An error along the directions costs less the more blocks are still to come, since those will make up for it.
    reach = directions @ torch.linalg.solve(own, directions.mT)
    later = F.pad(reach[1:].flip(0).cumsum(0).flip(0), (0, 0, 0, 0, 0, 1))
    weighted = torch.linalg.solve(torch.eye(RANK, device="cpu") + later, directions)
    inverses = torch.linalg.inv(own + directions.mT @ weighted)
    lower = torch.linalg.cholesky((inverses + inverses.mT) / 2)
    pivots = lower.diagonal(dim1=1, dim2=2)[:, None]
    cost = (pivots.amin(2, keepdim=True) / pivots).square()
    return torch.cat([cost, lower / pivots, weighted @ inverses, directions], 1).float()


def _scale_values(stored: Tensor) -> Tensor:
    """Reads scale bytes as the fp16 numbers that have their sign, three exponent bits and four mantissa bits."""
    return (stored.view(torch.int8).short() << 6 & ~0x6000).view(torch.float16).float()


def _scale_bytes(values: Tensor, offsets: Tensor | int = 0) -> Tensor:
    """Returns the nearest scale bytes, with `offsets` added to their magnitudes."""
    sizes = _scale_values(torch.arange(128, dtype=torch.uint8, device=values.device))
    nearest = torch.bucketize(values.abs().contiguous(), (sizes[1:] + sizes[:-1]) / 2)
    return ((nearest + offsets).clamp(0, 127) + 128 * (values < 0)).to(torch.uint8)


def _power_below(x: Tensor) -> Tensor:
    return (x.clamp_min(2.0**-60).view(torch.int32) & 0x7F800000).view(torch.float32)


class RotatedFormat(TableFormat):
    """Its `Codes` are those of the rotated weights, and `weights` turns them back. Padding takes part in that.

    Rotated blocks are alike in size, so a scale is one byte, times a float32 factor for the row in the panel's header.
    """

    scales_inputs = True
    panel_header = 4 * PANEL

    def __init__(self, name: str, values: Sequence[int], offsets: range) -> None:
        super().__init__(name, values, None, version=3)
        self.header, self.block_bytes = PANEL, self.block_bytes - PANEL
        self._offsets = offsets  # The search tries these scale bytes around each that maps the peak to an end.

    def weights(self, matrix: Codes) -> Tensor:
        return rotate(super().weights(matrix))

    def pack(self, matrix: Codes, factors: Tensor | None = None) -> Tensor:
        scales = matrix.scales.float()
        factors = 256 * _power_below(scales.abs().amax(1, keepdim=True)) if factors is None else factors
        header = _scale_bytes(scales / factors).unflatten(0, (-1, PANEL)).transpose(1, 2)
        blocks = torch.cat([header, pack_codes(matrix.codes, self.code_bits)], -1).flatten(1)
        return torch.cat([factors.reshape(-1, PANEL).view(torch.uint8), blocks], 1)

    def unpack(self, panels: Tensor, ids: Tensor | None = None) -> Codes:
        factors = pick_rows(panels[:, : self.panel_header].view(torch.float32), ids)
        blocks = panels[:, self.panel_header :].unflatten(1, (-1, self.block_bytes))
        scales = _scale_values(pick_rows(blocks[..., :PANEL].transpose(1, 2), ids)) * factors[:, None]
        return Codes(unpack_codes(blocks[..., PANEL:], ids, self.code_bits), scales)

    def encode(self, weights: Tensor, importance: Tensor) -> Tensor:
        tables, rotated = feedback_table(importance, weights.shape[1]).to(weights.device), rotate(weights)
        if not (largest := rotated.abs().amax(1)).max() <= torch.finfo(torch.float16).max:
            raise TooLarge(self.name)
        factors, sums, codes, scales = 16 * _power_below(largest), weights.new_zeros(len(weights), RANK), [], []
        for exact, table in zip(rotated.split(BLOCK, 1), tables, strict=True):
            cost, passed_on, shift, directions = table.split([1, BLOCK, RANK, RANK])
            code, scale = self._round_block(exact + sums @ shift, factors, cost[0], passed_on)
            sums = sums + (exact - self.values(code) * scale[:, None]) @ directions.T
            codes.append(code)
            scales.append(scale)
        return self.pack(Codes(torch.stack(codes, 1), torch.stack(scales, 1)), factors[:, None])

    def _round_block(self, block: Tensor, factors: Tensor, cost: Tensor, passed_on: Tensor) -> tuple[Tensor, Tensor]:
        """Rounds [rows, 32] at every candidate scale, and returns the codes and the scale of least loss in each row."""
        (low, high), ends = block.aminmax(dim=1), self.codebook_on(block.device)[[0, -1], None]
        offsets = torch.tensor(self._offsets, device=block.device)[:, None, None]
        candidates = _scale_bytes(torch.where(high < low.abs(), low, high) / factors / ends, offsets)
        scales = _scale_values(candidates.flatten(0, 1)) * factors
        gains, errors = inverse(scales), block.new_zeros(BLOCK, *scales.shape)
        codes = torch.empty_like(errors, dtype=torch.uint8)
        for k, column in enumerate(block.T):
            wanted = column - torch.tensordot(passed_on[k, :k], errors[:k], 1)
            codes[k] = self.nearest_codes(wanted * gains)
            errors[k] = wanted - self.values(codes[k]) * scales
        best = torch.tensordot(cost, errors.square(), 1).argmin(0)
        rows = torch.arange(len(block), device=block.device)
        return codes[:, best, rows].T, scales[best, rows]


# A search over whole numbers within 32 of zero chose these values for the least error on Gaussian blocks. That range
# lets AVX2 sum a whole block in int16. The grids are lopsided, so that a scale of the other sign offers a second fit.
ROT4 = RotatedFormat("rot4", (-32, -23, -18, -14, -10, -7, -4, -1, 2, 5, 8, 11, 14, 18, 23, 29), range(-2, 4))
ROT3 = RotatedFormat("rot3", (-30, -18, -10, -4, 2, 8, 16, 26), range(-6, 4))
