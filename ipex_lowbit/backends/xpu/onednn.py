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
from ..torch.linear import round_tokens
from .layouts import Matrix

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

    def lookup(self, ids: Tensor) -> Tensor:
        return self.format.weights(self.codes(ids))


class Int4Matrix(_RepackedMatrix):
    """Computes x @ ((q - zero) * scale).T, with q as int32 [rows, cols / 8] and the scales as [blocks, rows].

    asym_int4 adds its minimums times the activations' block sums. A sym_int8 row is two rows with one scale: the high
    nibbles with zero point 8, which count sixteen times, and the low nibbles with zero point 0.
    """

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
        zeros = torch.tensor([0] if minimums else [8, 0][: self.nibbles_per_code], dtype=torch.int8, device="cpu")
        repeated = zeros.to(panels.device).repeat(len(self.scales), self.rows)
        self.zeros = _zero_points.setdefault((format.name, self.scales.shape, panels.device), repeated)

    def codes(self, rows: slice | Tensor) -> Codes:
        stored = self.data.view(torch.uint8).view(self.rows, self.nibbles_per_code, -1)[rows]
        nibbles = torch.stack([stored & 15, stored >> 4], -1).flatten(2)
        codes = (nibbles[:, 0] << 4) | nibbles[:, 1] if self.nibbles_per_code == 2 else nibbles[:, 0]
        minimums = None if self.minimums is None else self.minimums.T[rows]
        return Codes(codes.unflatten(1, (-1, BLOCK)), self.scales.T[:: self.nibbles_per_code][rows], minimums)

    def multiply(self, x: Tensor, rows: slice, linear: Any) -> Tensor:
        if x.dtype != torch.float16:  # The op needs x in the scales' dtype, so each token is scaled into fp16's range.
            peak = x.abs().amax(1, keepdim=True).float().clamp_min(1e-30)
            return (self.multiply((x / peak).half(), rows, linear) * peak).to(x.dtype)
        x, span = _padded(x), slice(rows.start * self.nibbles_per_code, rows.stop * self.nibbles_per_code)
        scales, zeros = self.scales[:, span].contiguous(), self.zeros[:, span].contiguous()
        with torch.xpu.device(x.device):  # The op runs on the current device, not on its arguments' device.
            y = int4_matmul(x, self.data[span], BLOCK, scales, zeros)
        if self.nibbles_per_code == 2:
            return torch.add(y[:, 1::2], y[:, ::2], alpha=16)
        return (
            y if self.minimums is None else torch.addmm(y, x.unflatten(1, (-1, BLOCK)).sum(2), self.minimums[:, rows])
        )


class Int8Matrix(_RepackedMatrix):
    """Holds a w8a8 matrix as plain int8 rows."""

    def __init__(self, format: Format, panels: Tensor, cols: int) -> None:
        super().__init__(format, panels, cols)
        self.data, self.scales = _convert_in_parts(
            format, panels, cols, lambda each: ((each.codes.flatten(1) ^ 128).view(torch.int8), each.scales)
        )

    def codes(self, rows: slice | Tensor) -> Codes:
        return Codes((self.data[rows].view(torch.uint8) ^ 128).unflatten(1, (-1, BLOCK)), self.scales[rows])

    def multiply(self, x: Tensor, rows: slice, linear: Any) -> Tensor:
        codes, step = round_tokens(x, linear.input_scale, linear.static_scale)
        # cuda's `_int_mm` takes no fewer than 17 tokens.
        codes = F.pad(codes.to(torch.int8), (0, -x.shape[1] % BLOCK, 0, max(0, 32 - len(x)) if x.is_cuda else 0))
        return (int8_matmul(codes, self.data[rows].T)[: len(x)] * step * self.scales[rows, 0]).to(x.dtype)
