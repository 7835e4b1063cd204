"""Reads the MXFP4 experts of gpt-oss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...formats import BLOCK
from ...formats.base import ceil_div
from .files import Entry
from .matrix import QuantizedMatrix, unpack_bits
from .reader import Reader


def e2m1_matrix(entry: Entry, codes: Tensor, scales: Tensor, cols: int) -> QuantizedMatrix:
    """Takes two codes to a byte, the even input in the low nibble, and an exponent for each 32."""
    return QuantizedMatrix(
        entry.name, len(codes), cols, "e2m1", 4, lambda some: unpack_bits(codes[some], 4, cols), scales, BLOCK
    )


class Mxfp4Reader(Reader):
    """A stack's `_scales` are [experts, outputs, inputs / 32], and its `_blocks` have 16 bytes for each scale."""

    label = "MXFP4"
    parts = marks = ("_blocks", "_scales")

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """The layout has no variants."""

    def entries(self, tensors: Mapping[str, Tensor]) -> list[Entry]:
        names = {key.rpartition("_")[0]: None for key in tensors if key.endswith(self.marks)}
        return [
            Entry(name, name, {part: tensors[name + part] for part in self.parts if name + part in tensors})
            for name in names
        ]

    def outputs(self, entry: Entry) -> int:
        return len(entry.take("_scales", [torch.uint8], (None, None)))

    def experts(self, entry: Entry, shape: torch.Size, transposed: bool) -> list[Entry]:
        experts, rows, cols = (shape[0], shape[2], shape[1]) if transposed else shape
        entry.take("_blocks", [torch.uint8], (experts, rows, ceil_div(cols, BLOCK), BLOCK // 2))
        entry.take("_scales", [torch.uint8], (experts, rows, ceil_div(cols, BLOCK)))
        return [entry.expert(number, False) for number in range(experts)]

    def read(self, entry: Entry, rows: int, cols: int) -> QuantizedMatrix:
        blocks = entry.take("_blocks", [torch.uint8], (rows, ceil_div(cols, BLOCK), BLOCK // 2))
        return e2m1_matrix(entry, blocks.flatten(1), entry.take("_scales", [torch.uint8], blocks.shape[:2]), cols)
