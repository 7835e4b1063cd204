"""Moves the codes of GGUF's blocks, as they are, into the formats that hold the same values.

Q4_K, Q5_K and IQ4_XS hold a scale as the product of two numbers, which is rounded to fp16. The others lose nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .base import BLOCK, PANEL, NotFinite, TooLarge
from .blocks import BlockFormat, Codes
from .integers import ASYM_INT4, ASYM_INT5, SYM_INT4, SYM_INT5, SYM_INT8
from .k_quants import Q2_K, Q3_K, Q6_K, KQuantFormat, SuperCodes
from .small_floats import IQ4_NL, MXFP4, powers_of_two

# Each reader takes [rows, GGUF blocks, bytes].


def _fp16(stored: Tensor) -> Tensor:
    values = stored.clone(memory_format=torch.contiguous_format).view(torch.float16)
    if not values.isfinite().all():
        raise NotFinite
    return values


def _fields(stored: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks each run of bytes: first the lowest field of every byte, then the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=stored.device)[:, None]
    return ((stored.unflatten(-1, (-1, 1, run)) >> shifts) & 2**bits - 1).flatten(-3)


def _in_blocks(codes: Tensor) -> Tensor:
    return codes.flatten(1).unflatten(1, (-1, BLOCK))


def _product(factor: Tensor, whole: Tensor) -> Tensor:
    scales = (factor.float() * whole).half().flatten(1)
    if not scales.isfinite().all():
        raise TooLarge("fp16 scales")
    return scales


def _plain(blocks: Tensor, bits: int, minimum: bool = False) -> Codes:
    """[scale][minimum, if any][32 fifth bits, if any][16 bytes of nibbles, or 32 int8]"""
    header = 2 + 2 * minimum
    fp16_fields = _fp16(blocks[..., :header]).unbind(-1)
    if bits == 8:
        return Codes(blocks[..., header:] ^ 128, *fp16_fields)
    codes = _fields(blocks[..., -16:], 4, 16)
    return Codes(codes | _fields(blocks[..., header:-16], 1, 1) << 4 if bits == 5 else codes, *fp16_fields)


def _mxfp4(blocks: Tensor) -> Codes:
    """[exponent][16 bytes of nibbles]"""
    if (blocks[..., 0] == 255).any():
        raise NotFinite
    return Codes(_fields(blocks[..., 1:], 4, 16), powers_of_two(blocks[..., 0]))


def _iq4_xs(blocks: Tensor) -> Codes:
    """[factor][the high two bits of 8 multipliers][their nibbles][128 bytes of nibbles]"""
    whole = _fields(blocks[..., 4:8], 4, 1) | _fields(blocks[..., 2:4], 2, 1) << 4
    return Codes(_in_blocks(_fields(blocks[..., 8:], 4, 16)), _product(_fp16(blocks[..., :2]), whole.float() - 32))


def _q4_or_q5_k(blocks: Tensor) -> Codes:
    """[two factors][8 scales and 8 minimums of six bits][256 fifth bits, if any][128 bytes of nibbles]"""
    factors, (first, second, rest) = _fp16(blocks[..., :4]), blocks[..., 4:16].split(4, -1)
    scales = torch.cat([first & 63, rest & 15 | first >> 6 << 4], -1)
    minimums = torch.cat([second & 63, rest >> 4 | second >> 6 << 4], -1)
    codes = _fields(blocks[..., -128:], 4, 32)
    if blocks.shape[-1] > 144:
        codes |= _fields(blocks[..., 16:48], 1, 32) << 4
    return Codes(_in_blocks(codes), _product(factors[..., :1], scales), _product(-factors[..., 1:], minimums))


def _super_codes(codes: Tensor, multipliers: Tensor, factors: Tensor) -> SuperCodes:
    return SuperCodes(_in_blocks(codes), multipliers.flatten(1).unflatten(1, (-1, 2)), _fp16(factors))


def _q6_k(blocks: Tensor) -> SuperCodes:
    """[128 bytes of nibbles][64 bytes of high bits][16 int8 multipliers][factor]"""
    low, high, multipliers, factor = blocks.split([128, 64, 16, 2], -1)
    return _super_codes(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, multipliers, factor)


def _q3_k(blocks: Tensor) -> SuperCodes:
    """[256 third bits][64 bytes of low bits][the nibbles of 16 multipliers][their high two bits][factor]"""
    high, low, nibbles, pairs, factor = blocks.split([32, 64, 8, 4, 2], -1)
    multipliers = (_fields(nibbles, 4, 8) | _fields(pairs, 2, 4) << 4) - 32
    return _super_codes(_fields(low, 2, 32) | _fields(high, 1, 32) << 2, multipliers, factor)


def _q2_k(blocks: Tensor) -> SuperCodes:
    """[16 bytes, each a scale and a minimum][64 bytes of codes][two factors]"""
    multipliers, codes, factors = blocks.split([16, 64, 4], -1)
    return _super_codes(_fields(codes, 2, 32), multipliers, factors)


class _Type(NamedTuple):
    format: BlockFormat | KQuantFormat
    block_bytes: int
    read: Callable[[Tensor], Any]


_TYPES = {
    "Q4_0": _Type(SYM_INT4, 18, partial(_plain, bits=4)),
    "Q4_1": _Type(ASYM_INT4, 20, partial(_plain, bits=4, minimum=True)),
    "Q5_0": _Type(SYM_INT5, 22, partial(_plain, bits=5)),
    "Q5_1": _Type(ASYM_INT5, 24, partial(_plain, bits=5, minimum=True)),
    "Q8_0": _Type(SYM_INT8, 34, partial(_plain, bits=8)),
    "Q2_K": _Type(Q2_K, 84, _q2_k),
    "Q3_K": _Type(Q3_K, 110, _q3_k),
    "Q4_K": _Type(ASYM_INT4, 144, _q4_or_q5_k),
    "Q5_K": _Type(ASYM_INT5, 176, _q4_or_q5_k),
    "Q6_K": _Type(Q6_K, 210, _q6_k),
    "IQ4_NL": _Type(IQ4_NL, 18, partial(_plain, bits=4)),
    "IQ4_XS": _Type(IQ4_NL, 136, _iq4_xs),
    "MXFP4": _Type(MXFP4, 17, _mxfp4),
}
SAME_VALUES = {name: each.format for name, each in _TYPES.items()}


def from_gguf_rows(type_name: str, rows: Tensor, cols: int) -> Tensor:
    """Returns the packed tensor, in the format `SAME_VALUES[type_name]`, for [rows, bytes] of GGUF blocks."""
    format, block_bytes, read = _TYPES[type_name]
    parts = (
        torch.cat([part, part.new_zeros(-len(part) % PANEL, part.shape[1])]).unflatten(1, (-1, block_bytes))
        for part in rows.split(format.rows_at_once(cols))
    )
    return format.from_panels(torch.cat([format.pack(read(part)) for part in parts]), len(rows), cols)
