"""One sequence's memory for a delta net or a short convolution."""

import torch
from torch import Tensor

from ..spec import Recurrent

_ROW_MULTIPLE = 16


class RecurrentState:
    """A ring of float32 snapshots of the convolution's last inputs and of a delta net's matrices.

    A step reads the current snapshot, and writes the memory after each of its last `keep` tokens into the next ones. So
    the current snapshot outlives a step that is interrupted, and adding the tokens to `length` commits one that is not.
    """

    def __init__(self, op: Recurrent, device: torch.device, keep: int = 1, length: int = 0) -> None:
        self.keep, self.length, self.origin = keep, length, length
        self._conv_shape, self._matrix_shape = (op.taps, op.channels), op.matrix_shape
        heads, rows, columns = op.matrix_shape
        self._row_size = -(-columns // _ROW_MULTIPLE) * _ROW_MULTIPLE
        with torch.inference_mode(False):
            size = op.taps * op.channels + heads * rows * self._row_size
            self.snapshots = torch.empty(keep + 1, size, dtype=torch.float32, device=device)
            self.snapshots[0] = 0
        self._step_start, self._unkept = length, 0

    def _settle(self) -> None:
        """Takes the tokens that left no snapshot out of the count, once their step is committed."""
        if self.length > self._step_start:
            self.origin, self._step_start, self._unkept = self.origin + self._unkept, self.length, 0

    def reserve(self, tokens: int) -> None:
        self._settle()
        self._unkept = max(tokens - self.keep, 0)

    def snapshot(self, ahead: int = 0) -> tuple[Tensor, Tensor]:
        """Views of the [taps, channels] inputs and the [heads, key_dim, value_dim] matrices, that many snapshots on."""
        self._settle()
        (taps, channels), (heads, rows, columns) = self._conv_shape, self._matrix_shape
        numbers = self.snapshots[(self.length - self.origin + ahead) % len(self.snapshots)]
        matrices = numbers[taps * channels :].view(heads, rows, self._row_size)
        return numbers[: taps * channels].view(taps, channels), matrices[..., :columns]
