"""16-bit float weights: a panel holds its 16 rows' values column by column."""

import torch
from torch import Tensor

from .base import BLOCK, PANEL, Format, TooLarge, pick_rows


class HalfFormat(Format):
    code_bits = 16
    block_bytes = 2 * PANEL * BLOCK

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.name, self.dtype = name, dtype

    def encode(self, weights: Tensor, importance: Tensor) -> Tensor:
        if weights.abs().max() > torch.finfo(self.dtype).max:
            raise TooLarge(self.name)
        return weights.to(self.dtype).unflatten(0, (-1, PANEL)).transpose(1, 2).flatten(1).view(torch.uint8)

    def decode(self, panels: Tensor, ids: Tensor | None = None) -> Tensor:
        return pick_rows(panels.view(self.dtype).unflatten(1, (-1, PANEL)).transpose(1, 2), ids).float()


FP16 = HalfFormat("fp16", torch.float16)
BF16 = HalfFormat("bf16", torch.bfloat16)
