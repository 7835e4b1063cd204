"""Picks each format's matmul on a device: oneDNN, else Triton, else plain torch."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats import BLOCK, PANEL, Format, RotatedFormat
from ...formats.rotated import rotate
from .. import verification
from ..torch import linear as reference
from ..verification import sample, verified
from .device import kernels, why_no_triton
from .layouts import Matrix, MergedBuffer, shared_buffer
from .onednn import Int4Matrix, Int8Matrix

_GEMV_TOKENS = 8


@functools.cache
def _rotation(device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return rotate(torch.eye(BLOCK, dtype=torch.float64, device="cpu")).to(dtype).to(device)


class PanelMatrix(Matrix):
    """Keeps the stored layout, which the Triton kernels read as it is."""

    def __init__(self, format: Format, panels: Tensor, cols: int) -> None:
        super().__init__(format, panels, cols)
        self.data = panels

    def _view(self, rows: slice) -> Tensor:
        return self.data[rows.start // PANEL : rows.stop // PANEL]

    def panels(self, rows: slice) -> Tensor:
        return self._view(rows).clone()

    def lookup(self, ids: Tensor) -> Tensor:
        return self.format.decode(self.data, ids)

    def multiply(self, x: Tensor, rows: slice, linear: Any) -> Tensor:
        if isinstance(self.format, RotatedFormat):  # The kernels read the rotated weights.
            x = F.pad(x, (0, -self.cols % BLOCK)) if self.cols % BLOCK else x
            x = (x.reshape(-1, BLOCK) @ _rotation(x.device, x.dtype)).view(x.shape)
        if len(x) <= _GEMV_TOKENS:
            return kernels().gemv(self.format, self._view(rows), x.contiguous())
        parts = self._view(rows).split(16 * self.format.rows_at_once(self.cols) // PANEL)
        return reference.joined(
            [F.linear(x, kernels().dequantize(self.format, part, x.shape[1], x.dtype)) for part in parts], 1
        )


def _compare(layout: type[Matrix], format: Format, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Returns a layout's results paired with the expected ones, for its self-test.

    The test matrix has a width that needs padding, and scales of both signs, as the scale search produces them.
    """
    rows, cols = 3 * PANEL, 136
    packed = format.quantize(sample(rows, cols))
    weights, matrix = format.dequantize(packed, cols), layout(format, format.panels(packed, cols).to(device), cols)
    unsmoothed = SimpleNamespace(
        input_scale=torch.ones(cols, device=device), static_scale=torch.zeros(1, device=device)
    )
    if not torch.equal(matrix.panels(slice(0, rows)).cpu(), format.panels(packed, cols)):
        raise ValueError("repacking changes the weights")
    pairs = []
    for tokens, dtype in ((1, torch.float16), (3, torch.float32), (19, torch.float16)):
        x = (sample(tokens, cols) * 60).round().clamp(-127, 127) / 64
        x[:, 0] = 127 / 64  # With this peak, w8a8 rounds these inputs exactly.
        pairs.append((matrix.multiply(x.to(device, dtype), slice(0, rows), unsmoothed), x @ weights.T))
    return pairs


def layout_for(format: Format, device: torch.device) -> type[Matrix] | None:
    candidates: dict[str, type[Matrix]] = {}
    if format.name == "w8a8":
        candidates["_int_mm"] = Int8Matrix
    elif device.type == "xpu" and format.name in ("sym_int4", "asym_int4", "sym_int8"):
        candidates["oneDNN's int4 matmul"] = Int4Matrix
    if format.name != "w8a8" and not why_no_triton():
        candidates["The Triton matmul"] = PanelMatrix
    for name, layout in candidates.items():
        if verified(f"{name} for {format.name}", device, lambda layout=layout: _compare(layout, format, device)):  # type: ignore[misc]
            return layout
    return None


def _mergeable(linears: Sequence[Any]) -> bool:
    """Returns whether the linears can share one matmul, for which they must take their input in the same way."""
    if len(linears) == 1:
        return True
    names = {getattr(linear, "format_name", None) for linear in linears}
    if len(names) > 1 or not names.isdisjoint((None, "w8a8")):
        return False
    matrices = {linear.matrix for linear in linears}
    return len(matrices) == len(linears) and len({each.arrangement for each in matrices}) == 1


def ensure_merged(linears: Sequence[Any]) -> MergedBuffer | None:
    """Returns one buffer for linears that share an input, repacking them if needed, or None without a fast path."""
    if not hasattr(linears[0], "format") or not _mergeable(linears):
        return None
    with verification.lock:
        if merged := shared_buffer(linears):
            return merged
        layout = layout_for(linears[0].format, linears[0].matrix.device)
        return MergedBuffer([linear.matrix for linear in linears], layout) if layout else None


def project(linears: Sequence[Any], x: Tensor) -> Tensor:
    if not _mergeable(linears):
        return torch.cat([project((linear,), x) for linear in linears], -1)
    if not hasattr(linears[0], "format"):
        weight, bias = linears[0].weight, linears[0].bias
        return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    if not x.numel():
        return x.new_empty(*x.shape[:-1], sum(linear.out_features for linear in linears))
    with verification.lock:  # Another thread may be saving the model, which restores the stored layout.
        merged = ensure_merged(linears)
        if merged is None:
            return reference.project(linears, x)
        if linears[0].format_name != "w8a8":  # Its layout scales the input as it rounds it.
            x = linears[0].matrix.arranged(x).to(x.dtype)
        y = merged.project(linears, x.reshape(-1, x.shape[-1]))
    return reference.add_biases(linears, y).view(*x.shape[:-1], -1)


def lookup_works(format: Format, device: torch.device) -> bool:
    def compare() -> list[tuple[Tensor, Tensor]]:
        cols, ids = 136, torch.tensor([PANEL + 5, 0], device="cpu")
        packed = format.quantize(sample(2 * PANEL, cols))
        rows = kernels().lookup(format, format.panels(packed, cols).to(device), ids.to(device), cols, torch.float32)
        return [(rows, format.dequantize(packed, cols)[ids])]

    return (
        not format.scales_inputs
        and not why_no_triton()
        and verified(f"The Triton lookup for {format.name}", device, compare)
    )


def _lookup_in_stored_layout(module: Any, ids: Tensor) -> Tensor:
    """Looks up rows in the stored layout.

    Triton does it only for a few tokens, where the dozen launches that plain torch takes would be noticeable.
    """
    format, width = module.format, module.embedding_dim
    if not 0 < ids.numel() <= _GEMV_TOKENS or not lookup_works(format, ids.device):
        return reference.embedding(module, ids)
    panels = format.panels(module.packed(), width)
    return (
        kernels()
        .lookup(format, panels, reference.checked_ids(module, ids), width, module.dtype)
        .view(*ids.shape, width)
    )


def embedding(module: Any, ids: Tensor) -> Tensor:
    """Looks up rows. An embedding that is tied to an output head is read from the head's merged buffer."""
    with verification.lock:
        merged = shared_buffer((module,))
        if merged is None:
            return _lookup_in_stored_layout(module, ids)
        first = merged.spans[module.matrix.merged_index].start
        rows = merged.matrix.lookup(reference.checked_ids(module, ids) + first)
    return rows[:, : module.embedding_dim].to(module.dtype).reshape(*ids.shape, module.embedding_dim)
