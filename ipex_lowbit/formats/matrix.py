"""A matrix in one of the weight formats, with all that is needed to read it."""

import copy
import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .base import Format

W8A8_SCALES = ("input_scale", "static_scale")


class PackedMatrix:
    """Its values never change, so copies share its bytes and a running kernel can rely on them.

    Under w8a8 it has two float32 `scales`: `input_scale` multiplies each input channel before the rounding, and
    `static_scale` is the step of that rounding, or 0 for a step per token.

    A device's back end may move the bytes into a `merged` layout. `packed()` undoes that.
    """

    def __init__(self, format: Format, cols: int, data: Tensor, scales: dict[str, Tensor] | None = None) -> None:
        self.format, self.rows, self.cols = format, len(data), cols
        if data.shape != format.shape(self.rows, cols) or data.dtype not in (torch.uint8, torch.int8):
            raise ValueError(f"{data.dtype} of shape {tuple(data.shape)} is no {format} matrix of {cols} columns.")
        self.data = (data if data.dtype == torch.uint8 else data.view(torch.uint8)).contiguous()
        self.scales = scales or {}
        if format.name == "w8a8" and not scales:
            self.scales = {
                "input_scale": data.new_ones(cols, dtype=torch.float32),
                "static_scale": data.new_zeros(1, dtype=torch.float32),
            }
        self.native: Any = None  # How the native core is told of it.
        self.merged: Any = None
        self.place = 0  # Among the members of the merged.
        self.tie: list[None] = []  # The same object in all matrices that stand for one weight on several devices.
        self._on_host: Any = None

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        rows, size = self.format.shape(self.rows, self.cols)
        return rows * size

    def packed(self) -> Tensor:
        """The bytes in the stored layout."""
        if merged := self.merged:
            return merged.release(self)
        return self.data

    def packed_for_others(self) -> Tensor:
        """The same bytes under another storage. Sending a tensor to a process frees its storage's old memory."""
        data = self.packed()
        return self._borrowed if type(data) is Tensor and data.is_cpu and not data.is_shared() else data

    @functools.cached_property
    def _borrowed(self) -> Tensor:
        return torch.from_numpy(self.data.numpy())

    def dequantized(self) -> Tensor:
        """[rows, cols] in float32."""
        values = self.format.dequantize(self.packed(), self.cols)
        return values * self.scales["input_scale"] if self.scales else values

    def holding(self, data: Tensor) -> "PackedMatrix":
        """This matrix around another copy of its bytes."""
        scales = {name: scale.to(data.device) for name, scale in self.scales.items()}
        moved = PackedMatrix(self.format, self.cols, data, scales)
        moved.tie = self.tie
        return moved

    def to(self, device: torch.device) -> "PackedMatrix":
        if device == self.device:
            return self
        # A head that comes back to its `cpu_embedding` shares those bytes again.
        on_host = self if self.data.is_cpu else self._on_host and self._on_host()
        if on_host and device.type == "cpu":
            return on_host
        with torch.inference_mode(False):
            moved = self.holding(self.packed().to(device))
        moved._on_host = on_host and weakref.ref(on_host)
        return moved

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedMatrix":
        twin = self.holding(self.packed())
        twin.tie = copy.deepcopy(self.tie, memo)
        return twin


class HasMatrix:
    """What a back end asks of a packed linear or embedding, beside `bias` and `dtype`."""

    @property
    def matrix(self) -> PackedMatrix:
        raise NotImplementedError

    @property
    def format(self) -> Format:
        return self.matrix.format

    @property
    def format_name(self) -> str:
        return self.matrix.format.name

    @property
    def input_scale(self) -> Tensor | None:
        return self.matrix.scales.get("input_scale")

    @property
    def static_scale(self) -> Tensor | None:
        return self.matrix.scales.get("static_scale")

    def packed(self) -> Tensor:
        return self.matrix.packed()

    def dequantized(self) -> Tensor:
        return self.matrix.dequantized()


@dataclass
class Operand(HasMatrix):
    """A matrix as one matmul or lookup sees it, whatever happens to its module meanwhile."""

    held: PackedMatrix
    bias: Tensor | None = None
    dtype: torch.dtype = torch.float32  # Of a lookup's rows.

    def __post_init__(self) -> None:
        self.out_features = self.num_embeddings = self.held.rows
        self.in_features = self.embedding_dim = self.held.cols

    @property
    def matrix(self) -> PackedMatrix:
        return self.held
