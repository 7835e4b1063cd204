"""The row formats of the KV cache, in plain torch. csrc/kernels/cache.h has the same layouts.

A row is one head of one token, padded with zeros to a multiple of 16 channels. A quantized row is rotated before
it is rounded, and depends on nothing but its own token. A quantized key row ends with its outlier channels in fp16.
"""

import functools
import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import unknown
from ..formats.search import inverse
from ..formats.small_floats import FP8_PEAK

LANES = 16
MAX_FP16 = 65504


def padded(head_dim: int) -> int:
    return head_dim + -head_dim % LANES


@functools.cache
def hadamard(dim: int, device: torch.device) -> Tensor:
    """Rotates runs of the largest power of two that divides `dim`. It is symmetric and its own inverse."""
    with torch.inference_mode(False):
        run = torch.ones(1, 1, dtype=torch.float32, device="cpu")
        while len(run) < dim & -dim:
            run = torch.cat([torch.cat([run, run], 1), torch.cat([run, -run], 1)])
        return torch.block_diag(*[run / math.sqrt(len(run))] * (dim // len(run))).to(device)


class Codec(ABC):
    name: str
    dtype: torch.dtype
    quantized: bool

    @abstractmethod
    def row_size(self, head_dim: int) -> int:
        """The number of elements of `dtype` in a row without outlier channels."""

    @abstractmethod
    def encode(self, states: Tensor, outliers: Tensor | None = None) -> Tensor:
        """Rounds [..., heads, tokens, head_dim] states to rows. `outliers` is [heads, count] channel numbers."""

    @abstractmethod
    def decode(self, rows: Tensor, head_dim: int, outliers: Tensor | None = None) -> Tensor: ...

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return get_codec, (self.name,)


class FloatCodec(Codec):
    quantized = False

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.name, self.dtype = name, dtype

    def row_size(self, head_dim: int) -> int:
        return padded(head_dim)

    def encode(self, states: Tensor, outliers: Tensor | None = None) -> Tensor:
        if self.dtype == torch.float16 != states.dtype:
            states = states.float().clamp(-MAX_FP16, MAX_FP16)
        missing = -states.shape[-1] % LANES
        return (F.pad(states, (0, missing)) if missing else states).to(self.dtype)

    def decode(self, rows: Tensor, head_dim: int, outliers: Tensor | None = None) -> Tensor:
        return rows[..., :head_dim]


def _bf16_away_from_zero(scales: Tensor) -> Tensor:
    """Rounds scales so that no value is clipped by them."""
    rounded = ((scales.view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
    return torch.where(scales.isnan(), scales, rounded)


def _as_bytes(values: Tensor) -> Tensor:
    return values.contiguous().view(torch.uint8)


class QuantizedCodec(Codec):
    """A row is [codes][bf16 scales][outlier channels]."""

    dtype = torch.uint8
    quantized = True
    code_bits = 8

    def channels_per_scale(self, dim: int) -> int:
        return dim

    @abstractmethod
    def scales(self, groups: Tensor) -> Tensor: ...

    @abstractmethod
    def to_codes(self, scaled: Tensor) -> Tensor: ...

    @abstractmethod
    def from_codes(self, codes: Tensor) -> Tensor: ...

    def row_size(self, head_dim: int) -> int:
        dim = padded(head_dim)
        return dim * self.code_bits // 8 + 2 * dim // self.channels_per_scale(dim)

    def encode(self, states: Tensor, outliers: Tensor | None = None) -> Tensor:
        dim = padded(states.shape[-1])
        x, tail = F.pad(states.float(), (0, dim - states.shape[-1])), []
        if outliers is not None:
            index = outliers.long()[:, None].expand(*x.shape[:-1], -1)
            tail = [_as_bytes(x.gather(-1, index).clamp(-MAX_FP16, MAX_FP16).half())]
            x = x.scatter(-1, index, 0)
        groups = (x @ hadamard(dim, x.device)).float().unflatten(-1, (-1, self.channels_per_scale(dim)))
        scales = _bf16_away_from_zero(self.scales(groups))
        codes = self.to_codes(groups * inverse(scales)[..., None])
        return torch.cat([codes.flatten(-2), _as_bytes(scales.bfloat16()), *tail], -1)

    def decode(self, rows: Tensor, head_dim: int, outliers: Tensor | None = None) -> Tensor:
        dim, end = padded(head_dim), self.row_size(head_dim)
        code_bytes = dim * self.code_bits // 8
        scales = rows[..., code_bytes:end].view(torch.bfloat16)
        groups = self.from_codes(rows[..., :code_bytes].unflatten(-1, (scales.shape[-1], -1))) * scales[..., None]
        x = (groups.flatten(-2) @ hadamard(dim, rows.device)).float()
        if outliers is not None:
            index = outliers.long()[:, None].expand(*x.shape[:-1], -1)
            x = x.scatter(-1, index, rows[..., end:].view(torch.float16).float())
        return x[..., :head_dim]


class Int8Codec(QuantizedCodec):
    name = "sym_int8"

    def scales(self, groups: Tensor) -> Tensor:
        return groups.abs().amax(-1) / 127

    def to_codes(self, scaled: Tensor) -> Tensor:
        return scaled.round().to(torch.int8).view(torch.uint8)

    def from_codes(self, codes: Tensor) -> Tensor:
        return codes.view(torch.int8).float()


class Fp8Codec(QuantizedCodec):
    """An E4M3 code is read as 1/256 of its value, as in the weight format."""

    name = "fp8_e4m3"

    def scales(self, groups: Tensor) -> Tensor:
        return groups.abs().amax(-1) / FP8_PEAK

    def to_codes(self, scaled: Tensor) -> Tensor:
        return (scaled * 256).to(torch.float8_e4m3fn).view(torch.uint8)

    def from_codes(self, codes: Tensor) -> Tensor:
        return codes.view(torch.float8_e4m3fn).float() / 256


class Int4Codec(QuantizedCodec):
    """In each 16 channels the largest maps to -8. Byte j holds channel j, and channel j + 8 above it."""

    name = "sym_int4"
    code_bits = 4

    def channels_per_scale(self, dim: int) -> int:
        return LANES

    def scales(self, groups: Tensor) -> Tensor:
        low, high = groups.aminmax(dim=-1)
        return torch.where(high < -low, low, high) / -8

    def to_codes(self, scaled: Tensor) -> Tensor:
        low, high = scaled.clamp(-8, 7).round().to(torch.int8).view(torch.uint8).chunk(2, -1)
        return (low & 15) | (high << 4)

    def from_codes(self, codes: Tensor) -> Tensor:
        return (torch.cat([codes << 4, codes], -1).view(torch.int8) >> 4).float()


# A codec's position is its number in csrc/api.h.
CODECS: dict[str, Codec] = {
    each.name: each
    for each in (
        FloatCodec("fp32", torch.float32),
        FloatCodec("fp16", torch.float16),
        FloatCodec("bf16", torch.bfloat16),
        Int8Codec(),
        Fp8Codec(),
        Int4Codec(),
    )
}
_ALIASES = {"fp8": "fp8_e4m3"}


def get_codec(name: object) -> Codec:
    if isinstance(name, str) and (found := CODECS.get(_ALIASES.get(name, name))):
        return found
    raise unknown("kv_cache format", name, [*CODECS, *_ALIASES])


def default_codec(dtype: torch.dtype, keep_float32: bool = False) -> Codec:
    """Picks the 16-bit format that suits activations of `dtype`."""
    if dtype == torch.bfloat16:
        return CODECS["bf16"]
    return CODECS["fp32" if keep_float32 and dtype != torch.float16 else "fp16"]
