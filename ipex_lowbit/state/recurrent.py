"""One sequence's memory for a delta net or a short convolution."""

import torch
from torch import Tensor

from ..spec import Recurrent

_ROW_MULTIPLE = 16


def row_size(op: Recurrent) -> int:
    """The numbers in a stored row of a delta net's matrix."""
    return -(-op.matrix_shape[2] // _ROW_MULTIPLE) * _ROW_MULTIPLE


def snapshot_size(op: Recurrent) -> int:
    heads, rows, _ = op.matrix_shape
    return op.taps * op.channels + heads * rows * row_size(op)


class RecurrentState:
    """A ring of float32 snapshots of the convolution's last inputs and of a delta net's matrices.

    A step reads the current snapshot, and writes the memory after each of its last `keep` tokens into the next ones. So
    the current snapshot outlives a step that is interrupted, and adding the tokens to `length` commits one that is not.
    """

    def __init__(self, op: Recurrent, device: torch.device, keep: int = 1, length: int = 0) -> None:
        self.keep, self.length, self.origin = keep, length, length
        self._conv_shape, self._matrix_shape = (op.taps, op.channels), op.matrix_shape
        self._row_size = row_size(op)
        with torch.inference_mode(False):
            self.snapshots = torch.empty(keep + 1, snapshot_size(op), dtype=torch.float32, device=device)
            self.snapshots[0] = 0
        self._step_start, self._unkept = length, 0

    def _settle(self) -> None:
        """Takes the tokens that left no snapshot out of the count, once their step is committed."""
        if self.length > self._step_start:
            self.origin, self._step_start, self._unkept = self.origin + self._unkept, self.length, 0

    def reserve(self, tokens: int) -> None:
        self._settle()
        self._unkept = max(tokens - self.keep, 0)

    @property
    def current(self) -> int:
        """The number of the snapshot that the next step reads."""
        self._settle()
        return (self.length - self.origin) % len(self.snapshots)

    def fill(self, numbers: Tensor, length: int) -> None:
        """Goes on from a copy of the current row of `snapshots` of a state that had seen `length` tokens."""
        self.snapshots[0] = numbers
        self.length = self.origin = self._step_start = length

    def snapshot(self, ahead: int = 0) -> tuple[Tensor, Tensor]:
        """Views of the [taps, channels] inputs and the [heads, key_dim, value_dim] matrices, that many snapshots on."""
        (taps, channels), (heads, rows, columns) = self._conv_shape, self._matrix_shape
        numbers = self.snapshots[(self.current + ahead) % len(self.snapshots)]
        matrices = numbers[taps * channels :].view(heads, rows, self._row_size)
        return numbers[: taps * channels].view(taps, channels), matrices[..., :columns]
