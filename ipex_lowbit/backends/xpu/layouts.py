"""Repacks weights into the layout that a device's matmul needs, with several linears in one buffer.

`.to(device)` moves the stored bytes as they are. At first use a `MergedBuffer` repacks them and replaces them, leaving
each packed matrix with a view of its own rows. Code that needs the stored layout again calls `release`. So only one
copy exists at a time, and converting back loses nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...formats import PANEL, Format
from ...formats.base import ceil_div
from .. import verification

GEMV_TOKENS = 8  # Up to this many tokens are bound by the reading of the weights.


class Matrix(ABC):
    """Holds whole panels of one format in a device's layout. Its main tensor, `data`, is ordered by row."""

    data: Tensor
    token_counts: tuple[int, ...]  # Its self-test multiplies these numbers of tokens, one for each of its ways.

    def __init__(self, format: Format, panels: Tensor, cols: int) -> None:
        self.format, self.cols, self.rows = format, cols, len(panels) * PANEL

    @abstractmethod
    def panels(self, rows: slice) -> Tensor:
        """Returns the given rows in the stored layout."""

    @abstractmethod
    def lookup(self, ids: Tensor, first_row: int, dtype: torch.dtype) -> Tensor:
        """Returns the rows `ids`, counted from `first_row`."""

    @abstractmethod
    def multiply(self, x: Tensor, rows: slice, linear: Any) -> Tensor:
        """Multiplies [tokens, cols] by the given rows. `linear` is the layer that owns the first of them.

        A rotated format takes inputs that are rotated already.
        """


class MergedBuffer:
    """Holds several packed matrices, its members, as consecutive rows of one matrix in a device's layout."""

    repacks = 0  # This counts the times that any matrix has changed its memory, after which a graph is stale.

    def __init__(self, members: Sequence[Any], layout: type[Matrix]) -> None:
        format, cols, end = members[0].format, members[0].cols, 0
        self.spans = list[slice]()
        MergedBuffer.repacks += 1
        with torch.inference_mode(False), torch.no_grad():
            self.matrix = layout(format, torch.cat([format.panels(each.packed(), cols) for each in members]), cols)
            data = self.matrix.data.view(self.matrix.rows, -1)
            for merged_index, member in enumerate(members):
                self.spans.append(slice(end, end := end + ceil_div(member.rows, PANEL) * PANEL))
                member.merged, member.merged_index, member.data = self, merged_index, data[self.spans[-1]]

    def release(self, member: Any) -> Tensor:
        """Converts a member back to the stored layout, and returns its bytes."""
        with verification.lock, torch.inference_mode(False), torch.no_grad():
            if member.merged is self:
                MergedBuffer.repacks += 1
                panels = self.matrix.panels(self.spans[member.merged_index])
                member.data, member.merged = member.format.from_panels(panels, member.rows, member.cols), None
            return member.packed()

    def project(self, linears: Sequence[Any], x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Returns the outputs of consecutive members with their padding, and a view of each one's own."""
        spans = [self.spans[linear.matrix.merged_index] for linear in linears]
        first = spans[0].start
        y = self.matrix.multiply(x, slice(first, spans[-1].stop), linears[0])
        pairs = zip(linears, spans, strict=True)
        return y, [y.narrow(1, span.start - first, linear.out_features) for linear, span in pairs]


def shared_buffer(modules: Sequence[Any]) -> MergedBuffer | None:
    """Returns the buffer that holds these modules' matrices consecutively, or None if there is none."""
    members = [module.matrix for module in modules]
    merged, first = members[0].merged, members[0].merged_index
    together = all(each.merged is merged and each.merged_index == first + step for step, each in enumerate(members))
    return merged if together else None
