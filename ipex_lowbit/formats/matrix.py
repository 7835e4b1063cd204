"""A matrix in one of the weight formats, with all that is needed to read it."""

import copy
import functools
import hashlib
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .base import PANEL, Format, ceil_div

SCALE_DTYPES = {"input_scale": torch.float32, "static_scale": torch.float32, "input_order": torch.int32}


def scale_shapes(
    format: Format, cols: int, groups: int | None = None, ordered: bool = False
) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of a matrix's `scales`. `groups` counts the experts of a stack if each has its own input."""
    if format.name == "w8a8":
        return {"input_scale": (cols,), "static_scale": (1,)}
    if format.scales_inputs:
        return {"input_scale": (cols,) if groups is None else (groups, cols)}
    return {"input_order": (cols,)} if ordered else {}


def _check_order(format: Format, order: Tensor, cols: int) -> None:
    if format.scales_inputs:
        raise ValueError(f"a {format} matrix takes no input_order")
    if type(order) is Tensor and order.is_cpu and not torch.compiler.is_compiling():
        every = torch.arange(cols, dtype=torch.int32, device="cpu")
        if order.dtype != torch.int32 or not torch.equal(order.sort().values, every):
            raise ValueError(f"its input_order does not hold each number below {cols} once, as int32")


class PackedMatrix:
    """Holds a quantized matrix. Its values never change, so copies share its bytes and running kernels can rely on it.

    A w8a8 matrix has two float32 `scales`: `input_scale` multiplies each input channel before the input is rounded, and
    `static_scale` is the step of that rounding, or 0 for a step per token. A rotated matrix has an `input_scale` alone,
    which for a stack may have a row for each expert. Any other may have an `input_order`: its stored column j then
    multiplies input `input_order[j]`.

    A GPU back end may repack the bytes into a `MergedBuffer`, together with other matrices. `packed()` undoes that.
    """

    def __init__(self, format: Format, cols: int, data: Tensor, scales: dict[str, Tensor] | None = None) -> None:
        self.format, self.rows, self.cols = format, len(data), cols
        if data.shape != format.shape(self.rows, cols) or data.dtype not in (torch.uint8, torch.int8):
            raise ValueError(f"{data.dtype} of shape {tuple(data.shape)} is no {format} matrix of {cols} columns.")
        self.data = (data if data.dtype == torch.uint8 else data.view(torch.uint8)).contiguous()
        self.scales = scales or {}
        if "input_order" in self.scales:
            _check_order(format, self.scales["input_order"], cols)
        if format.scales_inputs and not scales:
            self.scales = {
                name: data.new_full(shape, name == "input_scale", dtype=torch.float32)
                for name, shape in scale_shapes(format, cols).items()
            }
        self.native: Any = None  # The CPU back end keeps its description of the matrix for the native core here.
        self.merged: Any = None  # This is the `MergedBuffer` that holds the bytes, if one does.
        self.merged_index = 0  # This is the matrix's position among that buffer's members.
        self.tie: list[None] = []  # Matrices that stand for one weight on several devices share this object.
        self._host_copy: Any = None

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        rows, size = self.format.shape(self.rows, self.cols)
        return rows * size

    def packed(self) -> Tensor:
        """Returns the bytes in the stored layout, taking them out of their merged buffer if they are in one."""
        if merged := self.merged:
            return merged.release(self)
        return self.data

    def shareable_bytes(self) -> Tensor:
        """Returns the packed bytes under a separate storage object, for use outside the package.

        Sending a tensor to another process frees its storage's old memory, which must not happen to the matrix's own.
        """
        data = self.packed()
        return self._aliased_data if type(data) is Tensor and data.is_cpu and not data.is_shared() else data

    @functools.cached_property
    def _aliased_data(self) -> Tensor:
        return torch.from_numpy(self.data.numpy())

    def dequantized(self) -> Tensor:
        """Returns the values as float32 [rows, cols]."""
        values = self.format.dequantize(self.packed(), self.cols)
        if (scale := self.scales.get("input_scale")) is not None:
            groups = scale.view(-1, 1, self.cols)
            return (values.unflatten(0, (len(groups), -1)) * groups).flatten(0, 1)
        order = self.scales.get("input_order")
        return values if order is None else values[:, order.argsort()]

    def arranged(self, x: Tensor) -> Tensor:
        """Returns the inputs as the stored columns take them: in their order, or scaled, which gives float32."""
        if (scale := self.scales.get("input_scale")) is not None:
            return x * scale
        order = self.scales.get("input_order")
        return x if order is None else x.index_select(-1, order)

    @functools.cached_property
    def arrangement(self) -> bytes:
        """Is equal for matrices whose `arranged` inputs are. It spares a device the comparison at every call."""
        return b"".join(hashlib.sha256(each.cpu().contiguous().numpy().data).digest() for each in self.scales.values())

    def expert(self, number: int, rows: int) -> "PackedMatrix":
        """Returns one of the matrices of `rows` that this one stacks, each padded with zeros to whole panels.

        It shares the stack's bytes, and keeps its padding rows.
        """
        padded = ceil_div(rows, PANEL) * PANEL
        scales = {name: each[number] if each.ndim == 2 else each for name, each in self.scales.items()}
        return PackedMatrix(self.format, self.cols, self.packed()[number * padded : (number + 1) * padded], scales)

    def with_data(self, data: Tensor) -> "PackedMatrix":
        """Returns the same matrix backed by `data`, which is another copy of its bytes."""
        scales = {name: scale.to(data.device) for name, scale in self.scales.items()}
        moved = PackedMatrix(self.format, self.cols, data, scales)
        moved.tie = self.tie
        return moved

    def to(self, device: torch.device) -> "PackedMatrix":
        if device == self.device:
            return self
        # An output head that returns to the CPU shares its bytes with the tied `cpu_embedding` again.
        on_host = self if self.data.is_cpu else self._host_copy and self._host_copy()
        if on_host and device.type == "cpu":
            return on_host
        with torch.inference_mode(False):
            moved = self.with_data(self.packed().to(device))
        moved._host_copy = on_host and weakref.ref(on_host)
        return moved

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedMatrix":
        twin = self.with_data(self.packed())
        twin.tie = copy.deepcopy(self.tie, memo)
        return twin


class HasMatrix:
    """Defines what a back end needs from a packed linear or embedding, besides `bias` and `dtype`."""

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
    def scales(self) -> dict[str, Tensor]:
        return self.matrix.scales

    @property
    def input_scale(self) -> Tensor | None:
        return self.scales.get("input_scale")

    @property
    def static_scale(self) -> Tensor | None:
        return self.scales.get("static_scale")

    def packed(self) -> Tensor:
        return self.matrix.packed()

    def dequantized(self) -> Tensor:
        return self.matrix.dequantized()


@dataclass
class Operand(HasMatrix):
    """Holds the matrix and bias for one matmul or lookup, so that changes to the module meanwhile cannot affect it."""

    packed_matrix: PackedMatrix
    bias: Tensor | None = None
    dtype: torch.dtype = torch.float32  # A lookup returns its rows in this dtype.

    def __post_init__(self) -> None:
        self.out_features = self.num_embeddings = self.packed_matrix.rows
        self.in_features = self.embedding_dim = self.packed_matrix.cols

    @property
    def matrix(self) -> PackedMatrix:
        return self.packed_matrix
