"""The weight formats, by name."""

from ..errors import unknown
from .base import BLOCK, PANEL, Format
from .blocks import BlockFormat, Codes
from .halves import BF16, FP16
from .integers import ASYM_INT4, ASYM_INT5, SYM_INT4, SYM_INT5, SYM_INT8, W8A8
from .k_quants import Q2_K, Q3_K, Q6_K, KQuantFormat
from .rotated import ROT3, ROT4, RotatedFormat
from .small_floats import FP4, FP6, FP8_E4M3, FP8_E5M2, IQ4_NL, MXFP4, NF4

__all__ = ["BLOCK", "FORMATS", "PANEL", "BlockFormat", "Codes", "Format", "KQuantFormat", "RotatedFormat", "get_format"]

# A format's position, counted from 1, is its number in csrc/api.h.
FORMATS: dict[str, Format] = {
    each.name: each
    for each in (
        SYM_INT4,
        ASYM_INT4,
        SYM_INT5,
        ASYM_INT5,
        SYM_INT8,
        NF4,
        FP4,
        FP6,
        FP8_E4M3,
        FP8_E5M2,
        FP16,
        BF16,
        W8A8,
        ROT4,
        ROT3,
        IQ4_NL,
        MXFP4,
        Q6_K,
        Q3_K,
        Q2_K,
    )
}
_ALIASES = {"fp8": "fp8_e4m3"}


def get_format(name: object) -> Format:
    """Returns the format of that name or alias. Any other name raises a `ValueError` that lists the choices."""
    if isinstance(name, str) and (found := FORMATS.get(_ALIASES.get(name, name))):
        return found
    raise unknown("weight format", name, [*FORMATS, *_ALIASES])
