"""Layouts for the matmuls that Intel has tuned: oneDNN's fused int4 one, and `_int_mm`."""

import weakref
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats import BLOCK, PANEL, BlockFormat, Codes, Format
from ...torch_internals import int4_matmul, int8_matmul
from ..torch.linear import joined, round_tokens
from .device import kernels, why_no_int8_matmul
from .layouts import GEMV_TOKENS, Matrix

_HALVES = (torch.float16, torch.bfloat16)
# Two matmuls of nibbles double the arithmetic. Past this many tokens, that outweighs decoding the weights in torch.
_MOST_TOKENS_TWICE = 512
# Matrices of the same format and shape share one tensor of zero points.
_zero_points: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()


def _convert_in_parts(
    format: Format, panels: Tensor, cols: int, convert: Callable[[Codes], tuple[Tensor, ...]]
) -> list[Tensor]:
    """Unpacks and converts the panels a few at a time, since codes are up to twice the size of the packed weights."""
    assert isinstance(format, BlockFormat)
    parts = [convert(format.unpack(part)) for part in panels.split(format.rows_at_once(cols) // PANEL)]
    return [torch.cat(pieces) for pieces in zip(*parts, strict=True)]


def _padded(x: Tensor) -> Tensor:
    return F.pad(x, (0, -x.shape[1] % BLOCK)) if x.shape[1] % BLOCK else x.contiguous()


class _RepackedMatrix(Matrix):
    format: BlockFormat

    @abstractmethod
    def codes(self, rows: slice | Tensor) -> Codes: ...

    def panels(self, rows: slice) -> Tensor:
        step = self.format.rows_at_once(self.cols)
        return torch.cat(
            [
                self.format.pack(self.codes(slice(first, min(first + step, rows.stop))))
                for first in range(rows.start, rows.stop, step)
            ]
        )

    def lookup(self, ids: Tensor, first_row: int, dtype: torch.dtype) -> Tensor:
        return self.decoded(ids + first_row if first_row else ids, dtype)[:, : self.cols]

    def decoded(self, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
        return self.format.weights(self.codes(rows)).to(dtype)

    def multiply_decoded(self, x: Tensor, rows: slice) -> Tensor:
        """Multiplies padded inputs by a stock matmul, with a bounded part of the weights as floats at a time."""
        step = 4 * self.format.rows_at_once(self.cols)
        parts = (slice(first, min(first + step, rows.stop)) for first in range(rows.start, rows.stop, step))
        return joined([F.linear(x, self.decoded(part, x.dtype)) for part in parts], 1)


class Int4Matrix(_RepackedMatrix):
    """Computes x @ ((q - zero) * scale).T, with q as int32 [rows, cols / 8] and the scales as [blocks, rows].

    The zero point is 8. asym_int4 adds each block's centre, the value of that code, times the activations' block sums.
    From its minimum the two terms would be large and of opposite signs, and 16 bits would lose their difference.
    A sym_int8 row is two rows with one scale: the high nibbles, which count sixteen times, and the low ones from 0.
    """

    token_counts: tuple[int, ...] = (1, 19)

    def __init__(self, format: Format, panels: Tensor, cols: int) -> None:
        super().__init__(format, panels, cols)
        self.nibbles_per_code = format.code_bits // 4

        def convert(matrix: Codes) -> tuple[Tensor, ...]:
            codes = matrix.codes.flatten(1)
            nibbles = torch.stack([codes >> 4, codes & 15], 1).flatten(0, 1) if self.nibbles_per_code == 2 else codes
            data = (nibbles[:, ::2] | (nibbles[:, 1::2] << 4)).contiguous().view(torch.int32)
            return data, *(part for part in matrix[1:] if part is not None)

        self.data, scales, *minimums = _convert_in_parts(format, panels, cols, convert)
        self.scales = scales.T[..., None].expand(-1, -1, self.nibbles_per_code).flatten(1).contiguous()
        self.minimums = minimums[0].T.contiguous() if minimums else None
        self._factors: dict[torch.dtype, tuple[Tensor, Tensor | None]] = {}
        zeros = torch.tensor([8, 0][: self.nibbles_per_code], dtype=torch.int8, device="cpu")
        repeated = zeros.to(panels.device).repeat(len(self.scales), self.rows)
        self.zeros = _zero_points.setdefault((format.name, self.scales.shape, panels.device), repeated)

    def factors(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """Returns the scales and the centres for activations of `dtype`, which the op wants them to have.

        The exact numbers that these were rounded from wait on the host for a save or a move.
        """
        dtype, device = torch.bfloat16 if dtype == torch.bfloat16 else torch.float16, self.data.device
        if dtype not in self._factors:
            with torch.inference_mode(False):
                scales, centres = self.scales.to(device), None
                if self.minimums is not None:
                    centres = (self.minimums.to(device).float() + 8 * scales.float()).to(dtype)
                    self.minimums = self.minimums.cpu()
                self._factors[dtype] = scales.to(dtype), centres
                self.scales = scales if torch.float16 in self._factors else scales.cpu()
        return self._factors[dtype]

    def _codes_of(self, rows: slice | Tensor) -> Tensor:
        stored = self.data.view(torch.uint8).view(self.rows, self.nibbles_per_code, -1)[rows]
        nibbles = torch.stack([stored & 15, stored >> 4], -1).flatten(2)
        codes = (nibbles[:, 0] << 4) | nibbles[:, 1] if self.nibbles_per_code == 2 else nibbles[:, 0]
        return codes.unflatten(1, (-1, BLOCK))

    def codes(self, rows: slice | Tensor) -> Codes:
        exact = self.scales.T[:: self.nibbles_per_code], None if self.minimums is None else self.minimums.T
        scales, minimums = (None if each is None else each[rows].to(self.data.device) for each in exact)
        assert scales is not None
        return Codes(self._codes_of(rows), scales, minimums)

    def decoded(self, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
        scales, centres = self.factors(dtype)
        steps = self._codes_of(rows).float().sub_(2 ** (self.format.code_bits - 1))
        weights = steps.mul_(scales.T[:: self.nibbles_per_code][rows][..., None])
        return (weights if centres is None else weights.add_(centres.T[rows][..., None])).flatten(1).to(dtype)

    def multiply(self, x: Tensor, rows: slice, linear: Any) -> Tensor:
        if x.dtype not in _HALVES:  # The op takes no float32, so each token is scaled into float16's range.
            peak = x.abs().amax(1, keepdim=True).float().clamp_min(1e-30)
            return (self.multiply((x / peak).half(), rows, linear) * peak).to(x.dtype)
        x, span = _padded(x), slice(rows.start * self.nibbles_per_code, rows.stop * self.nibbles_per_code)
        if self.nibbles_per_code == 2 and len(x) > _MOST_TOKENS_TWICE:
            return self.multiply_decoded(x, rows)
        scales, centres = self.factors(x.dtype)
        with torch.xpu.device(x.device):  # The op runs on the current device, not on its arguments' device.
            y = int4_matmul(x, self.data[span], BLOCK, scales[:, span].contiguous(), self.zeros[:, span].contiguous())
        if self.nibbles_per_code == 2:
            return torch.add(y[:, 1::2], y[:, ::2], alpha=16)
        return y if centres is None else torch.addmm(y, x.unflatten(1, (-1, BLOCK)).sum(2), centres[:, rows])


class TritonInt4Matrix(Int4Matrix):
    """Has four-bit codes. A few tokens that oneDNN would need several launches for take one of Triton's."""

    def lookup(self, ids: Tensor, first_row: int, dtype: torch.dtype) -> Tensor:
        return kernels().int4_lookup(ids, self.data, *self.factors(dtype), first_row, self.cols, dtype)

    def multiply(self, x: Tensor, rows: slice, linear: Any) -> Tensor:
        if len(x) <= GEMV_TOKENS and (x.dtype not in _HALVES or self.minimums is not None):
            return kernels().int4_gemv(x, self.data, *self.factors(x.dtype), rows)
        return super().multiply(x, rows, linear)


class Int8Matrix(_RepackedMatrix):
    """Holds a w8a8 matrix as plain int8 rows."""

    token_counts: tuple[int, ...] = (1, 19)

    def __init__(self, format: Format, panels: Tensor, cols: int) -> None:
        super().__init__(format, panels, cols)
        self.data, self.scales = _convert_in_parts(
            format, panels, cols, lambda each: ((each.codes.flatten(1) ^ 128).view(torch.int8), each.scales)
        )

    def codes(self, rows: slice | Tensor) -> Codes:
        return Codes((self.data[rows].view(torch.uint8) ^ 128).unflatten(1, (-1, BLOCK)), self.scales[rows])

    def multiply(self, x: Tensor, rows: slice, linear: Any) -> Tensor:
        codes, step = round_tokens(x, linear.input_scale, linear.static_scale)
        if why_no_int8_matmul(x.device):
            return self.multiply_decoded(_padded((codes * step).to(x.dtype)), rows)
        # cuda's `_int_mm` takes no fewer than 17 tokens.
        codes = F.pad(codes.to(torch.int8), (0, -x.shape[1] % BLOCK, 0, max(0, 32 - len(x)) if x.is_cuda else 0))
        return (int8_matmul(codes, self.data[rows].T)[: len(x)] * step * self.scales[rows, 0]).to(x.dtype)


class TritonInt8Matrix(Int8Matrix):
    """Rounds and multiplies a few tokens in one launch."""

    def multiply(self, x: Tensor, rows: slice, linear: Any) -> Tensor:
        if len(x) <= GEMV_TOKENS:
            return kernels().int8_gemv(x, self.data[rows], self.scales[rows], linear.input_scale, linear.static_scale)
        return super().multiply(x, rows, linear)
