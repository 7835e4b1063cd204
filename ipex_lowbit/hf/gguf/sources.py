"""Reads one parameter from its tensors, in transformers' arrangement and a piece at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...errors import CheckpointError
from ...formats import Format
from .families.base import Order, Stored
from .header import StoredTensor
from .tensors import decode

Piece = Sequence[StoredTensor]  # A piece has the same part of each of a source's tensors.


def _indices(order: Order | None, count: int) -> np.ndarray | None:
    """Returns the number in the file of each row or column, or None if none moves."""
    numbers = np.arange(count)
    moved = numbers if order is None else order(numbers).ravel()
    return None if np.array_equal(moved, numbers) else moved


@dataclass(frozen=True)
class Source:
    stored: Stored
    tensors: tuple[StoredTensor, ...]  # There are none for a bias that every layer lacks, which is zero.
    shape: tuple[int, ...]  # This has the experts, if any, then the outputs and then the inputs.
    per_expert: bool
    transposed: bool  # The parameter has its inputs before its outputs.
    is_embedding: bool

    def pieces(self) -> Iterator[Piece]:
        """Yields each expert, or runs of whole panels of an embedding, or else the whole."""
        count = self.shape[0]
        if self.per_expert:
            return zip(*(tensor.unbind() for tensor in self.tensors), strict=True)
        if self.is_embedding:
            step = Format.rows_at_once(self.shape[1])
            sizes = [min(step, count - start) for start in range(0, count, step)]
            return zip(*(tensor.split(sizes) for tensor in self.tensors), strict=True)
        return iter([self.tensors])

    def row_order(self, piece: Piece) -> np.ndarray | None:
        return _indices(self.stored.rows, sum(tensor.shape[0] for tensor in piece))

    def column_order(self) -> np.ndarray | None:
        return _indices(self.stored.columns, self.shape[-1])

    def decode(self, piece: Piece) -> Tensor:
        """Returns a piece in float32, with its outputs first."""
        parts = [decode(tensor) for tensor in piece]
        values = torch.cat(parts) if len(parts) > 1 else parts[0]
        if (rows := self.row_order(piece)) is not None:
            values = values[rows]
        if (columns := self.column_order()) is not None:
            values = values[:, columns]
        if self.stored.restore and not (values := self.stored.restore(values)).isfinite().all():
            raise CheckpointError(f"{piece[0].path} is damaged: {piece[0].name} holds values that no model has.")
        return values

    def floats(self, dtype: torch.dtype) -> Tensor:
        """Returns the stock parameter."""
        if not self.tensors:
            return torch.zeros(self.shape, dtype=dtype)
        whole, at = torch.empty(math.prod(self.shape), dtype=dtype), 0
        for piece in self.pieces():
            values = self.decode(piece)
            whole[at : at + values.numel()], at = values.flatten(), at + values.numel()
        return whole.view(self.shape).mT.contiguous() if self.transposed else whole.view(self.shape)
