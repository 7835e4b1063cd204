"""Formats with unevenly spaced values: NF4, IQ4_NL and the small float types."""

import torch
from torch import Tensor

from .base import PANEL, pick_rows
from .blocks import BlockFormat, Codes, TableFormat
from .planes import pack_codes, unpack_codes
from .search import Search

# The NF4 code book is from Dettmers et al., "QLoRA" (2023).
_NF4 = (
    *(-1.0, -0.6961928010, -0.5250730515, -0.3949174881, -0.2844413817, -0.1847734302, -0.0910500363, 0.0),
    *(0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417, 0.4407098293, 0.5626170039, 0.7229568362, 1.0),
)
_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # These are llama.cpp's.
FP8_PEAK = 1.75  # This is the largest E4M3 value, 448, over 256. It keeps the scales well inside fp16's range.


def _e2_magnitudes(mantissa_bits: int) -> list[float]:
    """Returns the non-negative floats that have two exponent bits and an exponent bias of 1."""
    steps = 2**mantissa_bits
    return [m / steps if e == 0 else (1 + m / steps) * 2 ** (e - 1) for e in range(4) for m in range(steps)]


def _fp8(name: str, dtype: torch.dtype, unit: float) -> BlockFormat:
    values = torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float() * unit
    unused = values.abs() > FP8_PEAK
    return BlockFormat(name, values.masked_fill(unused, torch.nan).tolist(), Search(FP8_PEAK, 0.8), run=1)


class MicroscaledFormat(BlockFormat):
    """Stores each scale, a power of two, as one byte: its exponent plus 127. As `Codes` the scales are float32."""

    has_native_quantizer = False

    def __init__(self, name: str, values: list[float]) -> None:
        super().__init__(name, values, None, version=3)
        self.header, self.block_bytes = PANEL, self.block_bytes - PANEL

    def choose(self, blocks: Tensor, importance: Tensor) -> Codes:
        """Takes the least scale that clips nothing, or half of it if that leaves less error."""
        mantissas, exponents = (blocks.abs().amax(-1, keepdim=True) / float(self.codebook.max())).frexp()
        scales = powers_of_two((exponents + 127 - (mantissas == 0.5).int()).clamp(2, 252))
        errors = [
            ((self.values(self.nearest_codes(blocks / each)) * (each / scales) - blocks / scales).square() * importance)
            for each in (scales, scales / 2)
        ]
        scales = torch.where((errors[1] - errors[0]).sum(-1, keepdim=True) < 0, scales / 2, scales)
        return Codes(self.nearest_codes(blocks / scales), scales[..., 0])

    def pack(self, matrix: Codes) -> Tensor:
        exponents = (matrix.scales.float().view(torch.int32) >> 23).to(torch.uint8)
        header = exponents.unflatten(0, (-1, PANEL)).transpose(1, 2)
        return torch.cat([header, pack_codes(matrix.codes, self.code_bits)], -1).flatten(1)

    def unpack(self, panels: Tensor, ids: Tensor | None = None) -> Codes:
        blocks = panels.unflatten(1, (-1, self.block_bytes))
        scales = powers_of_two(pick_rows(blocks[..., :PANEL].transpose(1, 2), ids))
        return Codes(unpack_codes(blocks[..., PANEL:], ids, self.code_bits), scales)


def powers_of_two(exponents: Tensor) -> Tensor:
    """Returns exactly 2 ** (exponents - 127) in float32, for exponents from 0 to 254. 255 gives infinity."""
    return (exponents.int() << 23).clamp_min(1 << 22).view(torch.float32)


_E2M1, _E2M3 = _e2_magnitudes(1), _e2_magnitudes(3)

NF4 = BlockFormat("nf4", _NF4, Search(1, 0.85, 0.03, 12))
FP4 = BlockFormat("fp4", _E2M1 + [-value for value in _E2M1], Search(6, 0.8))
MXFP4 = MicroscaledFormat("mxfp4", FP4.codebook.tolist())
IQ4_NL = TableFormat("iq4_nl", _IQ4_NL, Search(-127, 0.8), version=3)
# A code is 32 plus or minus the magnitude's five bits, so that codes rise with their values. Code 0 is unused.
FP6 = BlockFormat("fp6", [torch.nan] + [-value for value in _E2M3[:0:-1]] + _E2M3, Search(7.5, 0.8))
FP8_E4M3 = _fp8("fp8_e4m3", torch.float8_e4m3fn, 1 / 256)
FP8_E5M2 = _fp8("fp8_e5m2", torch.float8_e5m2, 1)
