"""Packed weights in the layout that a device's matmul wants, several linears to one buffer.

`.to(device)` moves the stored bytes as they are. At first use a `MergedBuffer` repacks them and takes their place,
leaving each packed matrix a view of its own rows. Whatever needs the stored layout again calls `release`. So there is
one copy at a time, and the way back loses nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...formats import PANEL, Format
from ...formats.base import ceil_div
from .. import verification


class Matrix(ABC):
    """Whole panels of one format, in a device layout whose main tensor, `data`, is ordered by row."""

    data: Tensor

    def __init__(self, format: Format, panels: Tensor, cols: int) -> None:
        self.format, self.cols, self.rows = format, cols, len(panels) * PANEL

    @abstractmethod
    def panels(self, rows: slice) -> Tensor:
        """Those rows in the stored layout."""

    @abstractmethod
    def lookup(self, ids: Tensor) -> Tensor:
        """Those rows as floats, with their padding."""

    @abstractmethod
    def multiply(self, x: Tensor, rows: slice, linear: Any) -> Tensor:
        """[tokens, cols] times those rows, of which `linear` owns the first."""


class MergedBuffer:
    def __init__(self, members: Sequence[Any], layout: type[Matrix]) -> None:
        format, cols, end = members[0].format, members[0].cols, 0
        self.spans = list[slice]()
        with torch.inference_mode(False), torch.no_grad():
            self.matrix = layout(format, torch.cat([format.panels(each.packed(), cols) for each in members]), cols)
            data = self.matrix.data.view(self.matrix.rows, -1)
            for place, member in enumerate(members):
                self.spans.append(slice(end, end := end + ceil_div(member.rows, PANEL) * PANEL))
                member.merged, member.place, member.data = self, place, data[self.spans[-1]]

    def release(self, member: Any) -> Tensor:
        """Gives a member its stored layout back."""
        with verification.lock, torch.inference_mode(False), torch.no_grad():
            if member.merged is self:
                panels = self.matrix.panels(self.spans[member.place])
                member.data, member.merged = member.format.from_panels(panels, member.rows, member.cols), None
            return member.packed()

    def project(self, linears: Sequence[Any], x: Tensor) -> Tensor:
        """The outputs of neighbouring members side by side, without biases."""
        spans = [self.spans[linear.matrix.place] for linear in linears]
        first = spans[0].start
        y = self.matrix.multiply(x, slice(first, spans[-1].stop), linears[0])
        if not any(linear.out_features % PANEL for linear in linears):
            return y
        return torch.cat(
            [y.narrow(1, span.start - first, linear.out_features) for linear, span in zip(linears, spans, strict=True)],
            1,
        )


def shared_buffer(modules: Sequence[Any]) -> MergedBuffer | None:
    """The merged that holds these modules next to each other, if one does."""
    members = [module.matrix for module in modules]
    merged, first = members[0].merged, members[0].place
    together = all(each.merged is merged and each.place == first + step for step, each in enumerate(members))
    return merged if together else None
