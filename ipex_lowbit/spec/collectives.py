"""What a layer needs from the other processes that hold parts of it."""

from typing import NamedTuple, Protocol

from torch import Tensor


class Ranks(Protocol):
    """The processes that run one model together. All of them make the same calls in the same order."""

    def sum(self, tensor: Tensor) -> None:
        """Replaces a contiguous tensor by the sum of every rank's."""


class SplitNorms(NamedTuple):
    """RMS norms on Q and K that span the heads of all ranks. The widths count no dummy heads."""

    ranks: Ranks
    q_width: int
    k_width: int
