"""Which part of a weight one rank holds, and how that part is taken out of the whole."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.cpu.memory import empty_weight
from ..formats import PANEL
from ..formats.matrix import PackedMatrix
from ..formats.slicing import take_columns, take_rows
from .slots import Layout
from .weight import PackedWeight


class Span(NamedTuple):
    """A run of heads or channels. The rank has room for `window`, and those of them outside `own` are dummies."""

    window: range
    own: range
    is_copy: bool = False  # An earlier rank holds the same ones.

    def scaled(self, factor: int, offset: int = 0) -> "Span":
        window, own = (range(each.start * factor + offset, each.stop * factor + offset) for each in self[:2])
        return Span(window, own, self.is_copy)

    def view(self, vector: Tensor | None) -> Tensor | None:
        """Returns the window of a whole vector. A dummy gets a real one's numbers, which do it no harm."""
        return None if vector is None else vector.detach()[self.window.start : self.window.stop]


class Cut(NamedTuple):
    """The outputs or the inputs of a matrix that a rank holds, as spans in a row. Inputs are one span."""

    axis: Literal["outputs", "inputs"]
    whole: int
    spans: tuple[Span, ...]

    @property
    def size(self) -> int:
        return sum(len(each.window) for each in self.spans)

    def _places(self) -> Iterator[tuple[Span, int]]:
        """Yields each span, with the place of its first own channel among this rank's."""
        end = 0
        for span in self.spans:
            yield span, end + span.own.start - span.window.start
            end += len(span.window)

    def take(self, whole: Tensor, dim: int) -> Tensor:
        """Copies this rank's channels out of a tensor that has them all along `dim`."""
        shape = list(whole.shape)
        shape[dim] = self.size
        part = whole.new_zeros(shape)
        for span, place in self._places():
            part.narrow(dim, place, len(span.own)).copy_(whole.narrow(dim, span.own.start, len(span.own)))
        return part

    def spread(self, part: Tensor, dim: int) -> Tensor:
        """Puts this rank's channels in their places among zeros, so that the sum over all ranks is the whole."""
        shape = list(part.shape)
        shape[dim] = self.whole
        whole = part.new_zeros(shape)
        for span, place in self._places():
            count = 0 if span.is_copy else len(span.own)  # A copy of nothing still keeps autograd's graphs alike.
            whole.narrow(dim, span.own.start, count).copy_(part.narrow(dim, place, count))
        return whole

    def of_matrix(self, matrix: Tensor) -> Tensor:
        """Takes floats as [outputs, inputs], or a stack of such matrices."""
        return self.take(matrix, -2 if self.axis == "outputs" else -1)

    def of_layout(self, layout: Layout) -> Layout:
        if self.axis == "inputs":
            return layout._replace(cols=self.size)
        if layout.stack is None:
            return layout._replace(rows=self.size)
        experts = layout.stack[0]
        return layout._replace(rows=experts * (self.size + -self.size % PANEL), stack=(experts, self.size))

    def of_packed(self, weight: PackedWeight, layout: Layout) -> PackedWeight:
        """Keeps the codes and scales, so the ranks hold the very values of the whole weight."""
        matrix, own = weight.matrix, self.of_layout(layout)
        scales = dict(matrix.scales)
        if self.axis == "inputs":
            window, kept, _ = self.spans[0]
            data = take_columns(matrix.format, matrix.packed(), matrix.cols, window, kept)
            if "input_scale" in scales:
                scales["input_scale"] = scales["input_scale"][..., window.start : window.stop].clone()
        else:
            ids = self.take(torch.arange(1, self.whole + 1, device=matrix.device), 0) - 1
            if layout.stack is not None:
                ids = F.pad(ids, (0, -len(ids) % PANEL), value=-1)
                starts = torch.arange(0, layout.rows, layout.rows // layout.stack[0], device=matrix.device)
                ids = torch.where(ids < 0, ids, starts[:, None] + ids).flatten()
            data = take_rows(matrix.format, matrix.packed(), matrix.cols, ids)
        data = empty_weight(tuple(data.shape)).copy_(data)
        return own.weight(PackedMatrix(matrix.format, own.cols, data, scales), weight.dtype)
