"""Packs a parameter from its tensors: from their own blocks where a format holds those, and otherwise by rounding."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...backends.cpu.memory import empty_weight
from ...errors import CheckpointError
from ...formats import BLOCK, FORMATS, BlockFormat, Format
from ...formats.gguf import SAME_VALUES, from_gguf_rows
from ...formats.matrix import PackedMatrix
from ...quantize.packing import pack
from ...quantize.selection import Target
from .sources import Piece, Source

_HALVES = {"F16": "fp16", "BF16": "bf16"}


def type_names(source: Source) -> list[str]:
    return list(dict.fromkeys(tensor.type.name for tensor in source.tensors))


def lossless_format(source: Source) -> Format | None:
    """Returns the format that holds the file's values, to the precision of fp16."""
    kind, *others = kinds = type_names(source)
    if not others:
        return FORMATS[_HALVES[kind]] if kind in _HALVES else SAME_VALUES.get(kind)
    # Only fp16 holds the blocks of any two types, and experts in fp16 would be most of a float model.
    return FORMATS["fp16"] if set(kinds) <= {"F16", *SAME_VALUES} and not source.per_expert else None


def nearest_format(source: Source) -> Format:
    """Returns a format that holds the same values, or else one with more bits, so that rounding again adds little."""
    bits = max(8 * tensor.size / math.prod(tensor.shape) for tensor in source.tensors)
    is_narrow = bits < 5 and len(type_names(source)) == 1
    return lossless_format(source) or FORMATS["asym_int5" if is_narrow else "sym_int8" if bits < 16 else "fp16"]


def _own_blocks(format: Format, source: Source, piece: Piece) -> Tensor:
    """Returns the panels of a piece whose blocks are already in `format`. Its columns keep the file's order."""
    rows, cols = np.concatenate([tensor.read() for tensor in piece]), source.shape[-1]
    if (order := source.row_order(piece)) is not None:
        rows = rows[order]
    return format.panels(from_gguf_rows(piece[0].type.name, torch.from_numpy(rows), cols), cols)


def _rounded(target: Target, source: Source, number: int, piece: Piece) -> Tensor:
    values = source.decode(piece)
    if target.rotation:
        target = replace(target, rotation=target.rotation.of_expert(number))
    return target.format.panels(pack(target, values[None] if source.per_expert else values), source.shape[-1])


def _joined(target: Target, pieces: Iterable[Tensor]) -> Tensor:
    """Puts the panels of each piece in the packed tensor as they come."""
    layout, at = target.distinct[0].layout, 0
    whole = empty_weight(target.format.shape(layout.rows, layout.cols))
    for panels in pieces:
        whole.view(-1)[at : at + panels.numel()], at = panels.flatten(), at + panels.numel()
    whole.view(-1)[at:] = 0
    return whole


def _with_columns(format: Format, data: Tensor, columns: np.ndarray) -> PackedMatrix:
    """Moves whole blocks where that is enough. Otherwise the columns stay, and the matrix reorders its input."""
    order = columns[::BLOCK] // BLOCK
    if isinstance(format, BlockFormat) and np.array_equal(columns, (order[:, None] * BLOCK + np.arange(BLOCK)).ravel()):
        blocks = format.panels(data, len(columns)).unflatten(1, (-1, format.block_bytes))
        blocks.copy_(blocks[:, order])
        return PackedMatrix(format, len(columns), data)
    return PackedMatrix(format, len(columns), data, {"input_order": torch.from_numpy(columns.argsort()).int()})


def packed(target: Target, source: Source) -> PackedMatrix:
    format, first = target.format, source.tensors[0]
    try:
        if len(type_names(source)) == 1 and format is SAME_VALUES.get(first.type.name):
            data = _joined(target, (_own_blocks(format, source, piece) for piece in source.pieces()))
            if (columns := source.column_order()) is not None:
                return _with_columns(format, data, columns)
        elif source.per_expert or source.is_embedding:
            data = _joined(target, (_rounded(target, source, *each) for each in enumerate(source.pieces())))
        else:
            data = pack(target, source.decode(source.tensors))
    except CheckpointError:
        raise
    except ValueError as error:
        names = " and ".join(tensor.name for tensor in source.tensors)
        raise CheckpointError(f"{first.path}: {names} cannot be {format.name}: {error}") from error
    return target.matrix(source.shape[-1], data)
