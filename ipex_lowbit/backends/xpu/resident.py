"""Packed weights in the layout that a device's matmul wants, several linears to one buffer.

`.to(device)` moves the stored bytes as they are. At first use a `Resident` repacks them and takes their place,
leaving each module a view of its own rows. Whatever needs the stored layout again calls `leave`. So there is one
copy at a time, and the way back loses nothing.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...formats import PANEL, Format
from ...formats.base import ceil_div

lock = threading.RLock()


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


class Resident:
    def __init__(self, modules: Sequence[Any], layout: type[Matrix]) -> None:
        format, cols = modules[0].format, modules[0].matrix_shape[1]
        self.modules, self.spans = list(modules), list[slice]()
        with torch.inference_mode(False), torch.no_grad():
            self.matrix = layout(format, torch.cat([format.panels(module.packed(), cols) for module in modules]), cols)
            self.byte_types, end = [module.weight.dtype for module in modules], 0
            data = self.matrix.data.view(self.matrix.rows, -1)
            for place, module in enumerate(modules):
                self.spans.append(slice(end, end := end + ceil_div(module.matrix_shape[0], PANEL) * PANEL))
                # T5's MLP casts its input to any weight dtype but int8.
                weight = module.replace_weight(data[self.spans[-1]].view(torch.int8))
                weight.resident, weight.place = self, place

    def leave(self) -> None:
        with lock, torch.inference_mode(False), torch.no_grad():
            for module, span, byte in zip(self.modules, self.spans, self.byte_types, strict=True):
                if getattr(module.weight, "resident", None) is self:
                    module.replace_weight(
                        module.format.from_panels(self.matrix.panels(span), *module.matrix_shape).view(byte)
                    )

    def project(self, linears: Sequence[Any], x: Tensor) -> Tensor:
        """The outputs of neighbouring members side by side, without biases."""
        spans = [self.spans[linear.weight.place] for linear in linears]
        first = spans[0].start
        y = self.matrix.multiply(x, slice(first, spans[-1].stop), linears[0])
        if not any(linear.out_features % PANEL for linear in linears):
            return y
        return torch.cat(
            [y.narrow(1, span.start - first, linear.out_features) for linear, span in zip(linears, spans, strict=True)],
            1,
        )


def shared_resident(modules: Sequence[Any]) -> Resident | None:
    """The resident that holds these modules next to each other, if one does."""
    weights = [module.weight for module in modules]
    resident = getattr(weights[0], "resident", None)
    together = resident and all(
        getattr(each, "resident", None) is resident and each.place == weights[0].place + step
        for step, each in enumerate(weights)
    )
    return resident if together else None
