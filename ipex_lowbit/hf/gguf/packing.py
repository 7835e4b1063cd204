"""Packs a parameter from its tensors: from their own blocks where a format holds those, and otherwise by rounding."""

import math

import numpy as np
import torch
from torch import Tensor

from ...backends.cpu.memory import empty_weight
from ...errors import CheckpointError
from ...formats import BLOCK, FORMATS, Format
from ...formats.gguf import SAME_VALUES, from_gguf_rows
from ...quantize.packing import pack
from ...quantize.selection import Target
from .sources import Piece, Source

_HALVES = {"F16": "fp16", "BF16": "bf16"}


def type_names(source: Source) -> list[str]:
    return list(dict.fromkeys(tensor.type.name for tensor in source.tensors))


def _block_order(source: Source) -> np.ndarray | None:
    """Returns the order of a row's blocks, or None if the columns move in a way that breaks blocks."""
    if (columns := source.column_order()) is None:
        return np.arange(source.shape[-1] // BLOCK)
    blocks = columns[::BLOCK] // BLOCK
    return blocks if np.array_equal(columns, (blocks[:, None] * BLOCK + np.arange(BLOCK)).ravel()) else None


def lossless_format(source: Source) -> Format | None:
    kind, *others = type_names(source)
    if others:
        return None
    if kind in _HALVES:
        return FORMATS[_HALVES[kind]]
    return None if _block_order(source) is None else SAME_VALUES.get(kind)


def nearest_format(source: Source) -> Format:
    """Returns a format that holds the same values, or else one with more bits, so that rounding again adds little."""
    bits = max(8 * tensor.size / math.prod(tensor.shape) for tensor in source.tensors)
    decodable_only = not any(kind in SAME_VALUES for kind in type_names(source))
    wider = "asym_int5" if bits < 5 and decodable_only else "sym_int8" if bits < 16 else "fp16"
    return lossless_format(source) or FORMATS[wider]


def _own_blocks(format: Format, source: Source, piece: Piece) -> Tensor:
    """Returns the panels of a piece whose blocks are already in `format`."""
    rows, cols = np.concatenate([tensor.read() for tensor in piece]), source.shape[-1]
    if (order := source.row_order(piece)) is not None:
        rows = rows[order]
    panels = format.panels(from_gguf_rows(piece[0].type.name, torch.from_numpy(rows), cols), cols)
    if source.column_order() is None:
        return panels
    return panels.unflatten(1, (-1, format.block_bytes))[:, _block_order(source)].flatten(1)


def _rounded(target: Target, source: Source, piece: Piece) -> Tensor:
    values = source.decode(piece)
    return target.format.panels(pack(target, values[None] if source.per_expert else values), source.shape[-1])


def packed(target: Target, source: Source) -> Tensor:
    format, layout, first = target.format, target.distinct[0].layout, source.tensors[0]
    keeps_blocks = format is lossless_format(source) and first.type.name in SAME_VALUES
    try:
        if not (keeps_blocks or source.per_expert or source.is_embedding):
            return pack(target, source.decode(source.tensors))
        whole, at = empty_weight(format.shape(layout.rows, layout.cols)), 0
        for piece in source.pieces():
            panels = _own_blocks(format, source, piece) if keeps_blocks else _rounded(target, source, piece)
            whole.view(-1)[at : at + panels.numel()], at = panels.flatten(), at + panels.numel()
    except CheckpointError:
        raise
    except ValueError as error:
        raise CheckpointError(f"{first.path}: {first.name} cannot be {format.name}: {error}") from error
    whole.view(-1)[at:] = 0
    return whole
