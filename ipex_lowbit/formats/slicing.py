"""Takes some rows or columns out of a packed matrix, without rounding anything again."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import BLOCK, PANEL, Format, ceil_div, pick_rows
from .blocks import BlockFormat
from .halves import HalfFormat
from .k_quants import SUPERBLOCK, KQuantFormat
from .rotated import RotatedFormat


def column_block(format: Format) -> int:
    """Returns the number of columns that share scales, and so must stay together."""
    return 1 if isinstance(format, HalfFormat) else SUPERBLOCK if isinstance(format, KQuantFormat) else BLOCK


def _repacked(format: Any, panels: Tensor, ids: Tensor) -> Tensor:
    is_zero, ids = ids < 0, ids.clamp_min(0)
    if isinstance(format, HalfFormat):
        return format.encode(format.decode(panels, ids).masked_fill_(is_zero[:, None], 0), ids)
    rows = format.unpack(panels, ids)
    for scales in (each for each in rows[1:] if each is not None):
        scales[is_zero] = 0
    if isinstance(format, BlockFormat):  # MXFP4 has no scale of zero.
        rows.codes[is_zero] = format.nearest_codes(torch.zeros(1, dtype=torch.float32, device=ids.device))
    if isinstance(format, RotatedFormat):
        return format.pack(rows, pick_rows(panels[:, : format.panel_header].view(torch.float32), ids)[:, None])
    return format.pack(rows)


def take_rows(format: Format, packed: Tensor, cols: int, ids: Tensor) -> Tensor:
    """Packs the rows `ids` of a packed matrix. A negative id stands for a row of zeros."""
    panels, wanted = format.panels(packed, cols), F.pad(ids, (0, -len(ids) % PANEL), value=-1).view(-1, PANEL)
    numbers = wanted[:, 0].clamp_min(0) // PANEL
    taken = panels.index_select(0, numbers)
    is_copy = (wanted == numbers[:, None] * PANEL + torch.arange(PANEL, device=ids.device)).all(1)
    for others in (~is_copy).nonzero()[:, 0].split(format.rows_at_once(cols) // PANEL):
        if len(others):
            taken[others] = _repacked(format, panels, wanted[others].flatten())
    return format.from_panels(taken, len(ids), cols)


def _window(parts: Tensor, window: range, kept: range, step: int, zero: Tensor | int = 0) -> Tensor:
    """Takes [panels, parts, bytes], where each part covers `step` columns."""
    first = window.start // step
    taken = parts[:, first : ceil_div(window.stop, step)].clone(memory_format=torch.contiguous_format)
    taken[:, : ceil_div(kept.start, step) - first] = zero
    taken[:, ceil_div(kept.stop, step) - first :] = zero
    return taken.flatten(1)


def take_columns(format: Format, packed: Tensor, cols: int, window: range, kept: range) -> Tensor:
    """Packs the columns in `window`, with zeros in those outside `kept`. No range may end inside a `column_block`."""
    if any(end % column_block(format) and end != cols for each in (window, kept) for end in (each.start, each.stop)):
        raise ValueError(f"A {format} matrix can be cut only at multiples of {column_block(format)} columns.")
    panels = format.panels(packed, cols)
    if isinstance(format, HalfFormat):
        columns = _window(panels.unflatten(1, (-1, 2 * PANEL)), window, kept, 1)
        return format.from_panels(F.pad(columns, (0, -len(window) % BLOCK * 2 * PANEL)), len(packed), len(window))
    header = panels[:, : format.panel_header]
    if isinstance(format, KQuantFormat):
        factors = panels[:, : format.header_bytes(panels.shape[1])]
        header = _window(factors.unflatten(1, (-1, format.super_bytes)), window, kept, SUPERBLOCK)
    blocks = panels[:, -ceil_div(cols, BLOCK) * format.block_bytes :].unflatten(1, (-1, format.block_bytes))
    zeros = format.quantize(torch.zeros(PANEL, BLOCK, dtype=torch.float32, device=packed.device))
    taken = _window(blocks, window, kept, BLOCK, format.panels(zeros, BLOCK)[0, -format.block_bytes :])
    return format.from_panels(torch.cat([header, taken], 1), len(packed), len(window))
