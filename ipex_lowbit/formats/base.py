"""What all weight formats share: a matrix is cut into panels of 16 rows, and those into blocks of 32 columns."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

PANEL = 16
BLOCK = 32
_WEIGHTS_AT_ONCE = 1 << 22  # This limit bounds the temporaries of the plain-torch code.


class NotFinite(ValueError):
    def __init__(self) -> None:
        super().__init__("it holds NaN or infinite values")


class TooLarge(ValueError):
    def __init__(self, format_name: str) -> None:
        super().__init__(f"its values are too large for {format_name}; bf16 has the range of float32")


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Format(ABC):
    """A format defines a matrix's layout in bytes, with plain-torch code to write and read it on any device."""

    name: str
    code_bits: int
    block_bytes: int  # This size covers all 16 rows of a block, scales included.
    panel_header = 0
    version = 1  # This is the first version of the checkpoint format that has it.
    has_native_quantizer = True
    scales_inputs = False  # Each matrix has an `input_scale`, so it can be no embedding.

    @property
    def bits_per_weight(self) -> float:
        return self.block_bytes * 8 / (PANEL * BLOCK)

    def __repr__(self) -> str:
        return self.name

    def panel_bytes(self, cols: int) -> int:
        return self.panel_header + ceil_div(cols, BLOCK) * self.block_bytes

    def shape(self, rows: int, cols: int) -> tuple[int, int]:
        """Returns the packed tensor's shape. It keeps `rows`, which transformers reads as the vocabulary size."""
        return rows, ceil_div(ceil_div(rows, PANEL) * self.panel_bytes(cols), rows)

    def panels(self, packed: Tensor, cols: int) -> Tensor:
        """Returns a [panels, bytes] view of a packed tensor."""
        count, size = ceil_div(len(packed), PANEL), self.panel_bytes(cols)
        return packed.view(torch.uint8).view(-1)[: count * size].view(count, size)

    def from_panels(self, panels: Tensor, rows: int, cols: int) -> Tensor:
        shape = self.shape(rows, cols)
        return F.pad(panels.reshape(-1), (0, shape[0] * shape[1] - panels.numel())).view(shape)

    @abstractmethod
    def encode(self, weights: Tensor, importance: Tensor) -> Tensor:
        """Encodes finite float32 weights, padded to whole panels and blocks, as [panels, bytes]."""

    @abstractmethod
    def decode(self, panels: Tensor, ids: Tensor | None = None) -> Tensor:
        """Decodes all rows of the panels, or the rows `ids`, to float32. The result includes the padding."""

    def quantize(self, weights: Tensor, importance: Tensor | None = None) -> Tensor:
        """Packs a matrix. `importance` says how much an error in each column counts."""
        rows, cols = weights.shape
        importance = torch.ones(cols) if importance is None else importance
        importance = F.pad(importance.to(weights.device), (0, -cols % BLOCK))
        parts = []
        for part in weights.split(self.rows_at_once(cols)):
            part = F.pad(part.float(), (0, -cols % BLOCK, 0, -len(part) % PANEL))
            if not part.isfinite().all():
                raise NotFinite
            parts.append(self.encode(part, importance))
        return self.from_panels(torch.cat(parts), rows, cols)

    def dequantize(self, packed: Tensor, cols: int) -> Tensor:
        return torch.cat(list(self.dequantize_in_parts(packed, cols)))

    def dequantize_in_parts(self, packed: Tensor, cols: int) -> Iterator[Tensor]:
        step = self.rows_at_once(cols)
        for index, panels in enumerate(self.panels(packed, cols).split(step // PANEL)):
            yield self.decode(panels)[: len(packed) - index * step, :cols]

    @staticmethod
    def rows_at_once(cols: int) -> int:
        return max(1, _WEIGHTS_AT_ONCE // (cols * PANEL)) * PANEL


def pick_rows(lanes: Tensor, ids: Tensor | None) -> Tensor:
    """Turns [panels, 16, ...] into [rows, ...], keeping all rows or only those in `ids`."""
    return lanes.flatten(0, 1) if ids is None else lanes[ids // PANEL, ids % PANEL]
