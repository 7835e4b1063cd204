"""A matrix as another tool has quantized it, in terms that are the same for every tool."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats.base import ceil_div
from ...formats.small_floats import FP4


@dataclass(frozen=True)
class QuantizedMatrix:
    """A weight is `(code - zero) * scale` for integers, and `value(code) * scale` for small floats.

    `scales` has a column for each `group_size` inputs, and a row for each `rows_per_scale` outputs.
    """

    name: str
    rows: int
    cols: int
    kind: Literal["int", "e4m3", "e2m1"]
    bits: int
    codes: Callable[[slice], Tensor]  # This unpacks some rows, as uint8 [rows, cols] in the order of the inputs.
    scales: Tensor  # Bytes are E8M0 exponents.
    group_size: int
    zeros: Callable[[], Tensor] | None = None  # Integers without zeros are centred on 2 ** (bits - 1).
    rows_per_scale: int = 1
    input_order: Tensor | None = None  # Sorting the columns in this order puts each group together.
    input_step: float | None = None  # The tool rounds the inputs to int8 by this step, or by one per token if it is 0.

    def float_scales(self) -> Tensor:
        """Returns float32 [rows, groups]."""
        scales = self.scales[torch.arange(self.rows) // self.rows_per_scale]
        return scales.view(torch.float8_e8m0fnu).float() if scales.dtype == torch.uint8 else scales.float()

    def zero_points(self) -> Tensor:
        """Returns uint8 [rows, groups]."""
        zeros = self.zeros() if self.zeros else torch.tensor(1 << self.bits - 1, dtype=torch.uint8)
        return zeros.expand(self.rows, self.scales.shape[1])

    def dequantized(self) -> Tensor:
        groups = torch.arange(self.cols) // self.group_size
        if self.input_order is not None:
            groups = groups[self.input_order.argsort()]
        codes = self.codes(slice(None))
        if self.kind == "int":
            values = codes.float() - self.zero_points()[:, groups]
        elif self.kind == "e4m3":
            values = codes.view(torch.float8_e4m3fn).float()
        else:
            values = FP4.values(codes)
        return values * self.float_scales()[:, groups]


def words_for(count: int, bits: int, word_bits: int = 32) -> int:
    return ceil_div(count * bits, word_bits)


def unpack_bits(words: Tensor, bits: int, count: int) -> Tensor:
    """Reads each row of a matrix as a little-endian stream of bits, and returns its first `count` fields as uint8."""
    data = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if bits == 8:
        return data[:, :count]
    mask = (1 << bits) - 1
    if 8 % bits == 0:
        return torch.stack([data >> at & mask for at in range(0, 8, bits)], -1).flatten(1)[:, :count]
    starts, data = torch.arange(count) * bits, F.pad(data, (0, 1)).int()
    pairs = data[:, starts // 8] | data[:, starts // 8 + 1] << 8
    return (pairs >> (starts % 8).int() & mask).to(torch.uint8)
