"""Picks each format's matmul on a device: oneDNN or Triton, else plain torch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats import PANEL, Format, RotatedFormat
from .. import verification
from ..torch import linear as reference
from ..verification import verified
from .activation import activate
from .device import kernels, triton_works
from .layouts import GEMV_TOKENS, Matrix, MergedBuffer, shared_buffer
from .onednn import Int4Matrix, Int8Matrix, TritonInt4Matrix, TritonInt8Matrix
from .operands import Inputs, Outputs
from .self_test.matrices import compare_layout
from .self_test.samples import path_name

_GEMM_TOKENS = 32  # More are worth decoding the weights for the matrix engine, which Triton does not use on every Arc.


class PanelMatrix(Matrix):
    """Keeps the stored layout, which the Triton kernels read as it is."""

    token_counts = (1, GEMV_TOKENS + 1, _GEMM_TOKENS + 1)

    def __init__(self, format: Format, panels: Tensor, cols: int) -> None:
        super().__init__(format, panels, cols)
        self.data = panels

    def _view(self, rows: slice) -> Tensor:
        return self.data[rows.start // PANEL : rows.stop // PANEL]

    def panels(self, rows: slice) -> Tensor:
        return self._view(rows).clone()

    def lookup(self, ids: Tensor, first_row: int, dtype: torch.dtype) -> Tensor:
        return kernels().lookup(self.format, self.data[first_row // PANEL :], ids, self.cols, dtype)

    def multiply(self, x: Tensor, rows: slice, linear: Any) -> Tensor:
        if len(x) <= _GEMM_TOKENS:
            return (kernels().gemv if len(x) <= GEMV_TOKENS else kernels().gemm)(self.format, self._view(rows), x)
        parts = self._view(rows).split(16 * self.format.rows_at_once(self.cols) // PANEL)
        return reference.joined(
            [F.linear(x, kernels().dequantize(self.format, part, x.shape[1], x.dtype)) for part in parts], 1
        )


_NAMES: dict[type[Matrix], str] = {
    TritonInt4Matrix: "oneDNN's int4 matmul beside Triton",
    Int4Matrix: "oneDNN's int4 matmul",
    TritonInt8Matrix: "_int_mm beside Triton",
    Int8Matrix: "_int_mm",
    PanelMatrix: "The Triton matmul",
}


def _works(layout: type[Matrix], format: Format, dtype: torch.dtype, device: torch.device) -> bool:
    if layout not in (Int4Matrix, Int8Matrix) and not triton_works(device):
        return False
    path = path_name(f"{_NAMES[layout]} for {format.name}", dtype)
    return verified(path, device, lambda: compare_layout(layout, format, dtype, device))


def layout_for(format: Format, dtype: torch.dtype, device: torch.device) -> type[Matrix] | None:
    candidates: list[type[Matrix]] = [PanelMatrix]
    if format.name == "w8a8":
        candidates = [TritonInt8Matrix, Int8Matrix]
    elif device.type == "xpu" and format.name in ("sym_int4", "asym_int4"):
        candidates = [TritonInt4Matrix, Int4Matrix, PanelMatrix]
    elif device.type == "xpu" and format.name == "sym_int8":  # oneDNN has no such matmul, and would do two of nibbles.
        candidates = [PanelMatrix, Int4Matrix]
    return next((each for each in candidates if _works(each, format, dtype, device)), None)


def _can_follow(group: list[Any], linear: Any) -> bool:
    """Returns whether a linear can share the group's matmul, for which it must take its input in the same way."""
    if not hasattr(linear, "format") or getattr(group[0], "format", None) is not linear.format:
        return False
    matrix = linear.matrix
    return all(each.matrix is not matrix for each in group) and group[0].matrix.arrangement == matrix.arrangement


def _groups(linears: Sequence[Any]) -> list[list[Any]]:
    groups: list[list[Any]] = []
    for linear in linears:
        if groups and _can_follow(groups[-1], linear):
            groups[-1].append(linear)
        else:
            groups.append([linear])
    return groups


def rotation_of(linears: Sequence[Any], dtype: torch.dtype) -> Tensor | None:
    """Returns the linears' `input_scale`, if they are one matmul that takes rotated inputs."""
    first = linears[0]
    if not isinstance(getattr(first, "format", None), RotatedFormat) or len(_groups(linears)) > 1:
        return None
    return first.input_scale if layout_for(first.format, dtype, first.matrix.device) else None


def _multiply(group: list[Any], inputs: Inputs) -> tuple[Tensor, list[Outputs]]:
    """Returns the result of the group's one matmul, and each linear's part of it."""
    x, first = inputs.values, group[0]
    if not hasattr(first, "format"):
        y = F.linear(x, first.weight.to(x.dtype), None if first.bias is None else first.bias.to(x.dtype))
        return y, [Outputs(y)]
    layout = layout_for(first.format, x.dtype, x.device)
    # Another thread may be saving the model, which restores the stored layout.
    with verification.lock:
        if layout is None:
            y = reference.project(group, x)
            return y, Outputs(y).split([each.out_features for each in group])
        merged = shared_buffer(group)
        if merged is None or type(merged.matrix) is not layout:
            merged = MergedBuffer([each.matrix for each in group], layout)
        if isinstance(first.format, RotatedFormat) and not inputs.is_rotated:
            x = activate(None, Outputs(x), rotation=first.input_scale).values
        elif not first.format.scales_inputs:  # The layout of w8a8 scales the input as it rounds it.
            x = first.matrix.arranged(x)
        y, parts = merged.project(group, x)
    return y, list(map(Outputs, parts, (each.bias for each in group)))


def project_each(linears: Sequence[Any], inputs: Inputs) -> list[Outputs]:
    """Multiplies one input by several linears. Neighbours that can share a matmul do."""
    return [outputs for group in _groups(linears) for outputs in _multiply(group, inputs)[1]]


def project(linears: Sequence[Any], x: Tensor) -> Tensor:
    """Returns the linears' outputs side by side."""
    if not x.numel():
        return x.new_empty(*x.shape[:-1], sum(linear.out_features for linear in linears))
    inputs, columns = Inputs(x.reshape(-1, x.shape[-1])), []
    for group in _groups(linears):
        y, parts = _multiply(group, inputs)
        for values, bias in parts:
            if bias is not None:
                values += bias
        has_padding = y.shape[1] > sum(linear.out_features for linear in group)
        columns += [each.values for each in parts] if has_padding else [y]
    return reference.joined(columns, 1).contiguous().view(*x.shape[:-1], -1)


def rows_of(module: Any, ids: Tensor) -> Tensor:
    """Looks up flat ids that are inside the table. A table that is tied to a head is read in the head's layout."""
    format, width = module.format, module.embedding_dim
    with verification.lock:
        if merged := shared_buffer((module,)):
            return merged.matrix.lookup(ids, merged.spans[module.matrix.merged_index].start, module.dtype)
        panels = format.panels(module.packed(), width)
        if not format.scales_inputs and _works(PanelMatrix, format, module.dtype, ids.device):
            return PanelMatrix(format, panels, width).lookup(ids, 0, module.dtype)
        return format.decode(panels, ids)[:, :width].to(module.dtype)


def embedding(module: Any, ids: Tensor) -> Tensor:
    if not ids.numel():
        return ids.new_empty(*ids.shape, module.embedding_dim, dtype=module.dtype)
    return rows_of(module, reference.checked_ids(module, ids)).reshape(*ids.shape, module.embedding_dim)
