"""Formats with unevenly spaced values: NF4 and the small float types."""

import torch

from .blocks import BlockFormat
from .search import Search

# The NF4 code book is from Dettmers et al., "QLoRA" (2023).
_NF4 = (
    *(-1.0, -0.6961928010, -0.5250730515, -0.3949174881, -0.2844413817, -0.1847734302, -0.0910500363, 0.0),
    *(0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417, 0.4407098293, 0.5626170039, 0.7229568362, 1.0),
)
FP8_PEAK = 1.75  # This is the largest E4M3 value, 448, over 256. It keeps the scales well inside fp16's range.


def _e2_magnitudes(mantissa_bits: int) -> list[float]:
    """Returns the non-negative floats that have two exponent bits and an exponent bias of 1."""
    steps = 2**mantissa_bits
    return [m / steps if e == 0 else (1 + m / steps) * 2 ** (e - 1) for e in range(4) for m in range(steps)]


def _fp8(name: str, dtype: torch.dtype, unit: float) -> BlockFormat:
    values = torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float() * unit
    unused = values.abs() > FP8_PEAK
    return BlockFormat(name, values.masked_fill(unused, torch.nan).tolist(), Search(FP8_PEAK, 0.8), run=1)


_E2M1, _E2M3 = _e2_magnitudes(1), _e2_magnitudes(3)

NF4 = BlockFormat("nf4", _NF4, Search(1, 0.85, 0.03, 12))
FP4 = BlockFormat("fp4", _E2M1 + [-value for value in _E2M1], Search(6, 0.8))
# A code is 32 plus or minus the magnitude's five bits, so that codes rise with their values. Code 0 is unused.
FP6 = BlockFormat("fp6", [torch.nan] + [-value for value in _E2M3[:0:-1]] + _E2M3, Search(7.5, 0.8))
FP8_E4M3 = _fp8("fp8_e4m3", torch.float8_e4m3fn, 1 / 256)
FP8_E5M2 = _fp8("fp8_e5m2", torch.float8_e5m2, 1)
