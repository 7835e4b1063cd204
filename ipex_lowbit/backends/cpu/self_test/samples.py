"""The self-test's inputs, and how it judges results."""

from typing import NamedTuple

import torch
from torch import Tensor

from ....formats import BLOCK, PANEL, BlockFormat, Codes, Format, KQuantFormat
from ....formats.base import ceil_div
from ....formats.k_quants import SUPERBLOCK, SuperCodes
from .. import abi, header

UNROUNDED = ("fp8_e4m3", "fp8_e5m2", "fp16", "bf16")  # These formats multiply floats. The others round them to int8.
_NF4_STEPS = 112.048  # The matmul holds NF4's code book as whole numbers, as csrc/kernels/codecs.h says.


class Mismatch(Exception):
    """The message names the kernel that gave a wrong result."""


def require_done(status: int, what: str) -> None:
    if status == header.OUT_OF_MEMORY:
        abi.check(status)
    if status:
        raise Mismatch(f"{what} gave the status {status}")


def require_close(got: Tensor, expected: Tensor, bound: Tensor | float, what: str) -> None:
    """Every element must be within its bound, which a NaN never is."""
    errors = (got.double() - expected).abs()
    if not (errors <= bound).all():
        raise Mismatch(f"{what} is off by {float(errors.max()):.1e}")


def unwritten(*shape: int, dtype: torch.dtype) -> Tensor:
    """An output in which an element that the kernel leaves out cannot pass."""
    return torch.full(shape, torch.nan, dtype=dtype)


class Matrix(NamedTuple):
    packed: Tensor
    values: Tensor  # The weights, in float64.
    multiplied: Tensor  # The values as the matmul reads them.


class Samples:
    """Uniform random numbers, which unlike normal ones are the same on every CPU. They use no global state."""

    def __init__(self) -> None:
        self._generator = torch.Generator("cpu").manual_seed(0)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32).uniform_(low, high, generator=self._generator)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=self._generator)

    def weights(self, rows: int, cols: int) -> Tensor:
        """Makes a matrix whose products are about as large as its inputs."""
        return self.uniform(-2 * cols**-0.5, 2 * cols**-0.5, rows, cols)

    def matrix(self, format: Format, rows: int, cols: int) -> Matrix:
        """Random codes and scales. The first row has the lowest code throughout, and the second the highest."""
        if isinstance(format, KQuantFormat):
            return self._k_quant_matrix(format, rows, cols)
        if not isinstance(format, BlockFormat):
            weights = self.weights(rows, cols).bfloat16().float()
            packed = format.quantize(weights, self.uniform(1, 1, cols))
            values = format.dequantize(packed, cols).double()
            return Matrix(packed, values, values)
        book, shape = format.codebook, (ceil_div(rows, PANEL) * PANEL, ceil_div(cols, BLOCK))
        ordered = book.argsort()[: int(book.isfinite().sum())]
        codes = ordered.take(self.integers(0, len(ordered) - 1, *shape, BLOCK)).to(torch.uint8)
        codes[0], codes[1] = ordered[0], ordered[-1]
        low, high = float(book[ordered[0]]), float(book[ordered[-1]])
        step = 5 * cols**-0.5 / (high - low)
        scales = self.uniform(step / 2, step, *shape)
        scales = scales[:, :1] if format.name == "w8a8" else scales.half()
        minimums = (scales.float() * (-high / 2)).half() if format.has_minimum else None
        matrix = Codes(codes, scales, minimums)
        if format.header == PANEL:  # A scale is rounded to one byte.
            matrix = matrix._replace(scales=format.unpack(format.pack(matrix)).scales)
        values = multiplied = format.weights(matrix)[:rows, :cols].double()
        if format.name == "nf4":
            whole = (format.values(codes).double() * _NF4_STEPS).round() / _NF4_STEPS
            multiplied = (whole * scales[..., None]).flatten(1)[:rows, :cols]
        return Matrix(format.from_panels(format.pack(matrix), rows, cols), values, multiplied)

    def _k_quant_matrix(self, format: KQuantFormat, rows: int, cols: int) -> Matrix:
        height, blocks, most = ceil_div(rows, PANEL) * PANEL, ceil_div(cols, BLOCK), 2**format.code_bits - 1
        codes = self.integers(0, most, height, blocks, BLOCK).to(torch.uint8)
        codes[0], codes[1] = 0, most
        step = 5 * cols**-0.5 / most / (15 if format.has_minimum else 128)
        factors = self.uniform(step / 2, step, height, ceil_div(cols, SUPERBLOCK), 1 + format.has_minimum).half()
        matrix = SuperCodes(codes, self.integers(0, 255, height, blocks, 2).to(torch.uint8), factors)
        values = format.weights(matrix)[:rows, :cols].double()
        return Matrix(format.from_panels(format.pack(matrix), rows, cols), values, values)
