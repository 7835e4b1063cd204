"""An Embedding with packed weights."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import backends
from .casts import Conversion, destination
from .packed import PackedModule


class LowBitEmbedding(PackedModule, nn.Embedding):
    dtype: torch.dtype  # Of the output. It follows the casts of the model.

    @property
    def matrix_shape(self) -> tuple[int, int]:
        return self.num_embeddings, self.embedding_dim

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype not in (torch.int64, torch.int32):
            raise ValueError(f"Token ids must be int64 or int32, not {input.dtype}.")
        rows = backends.embedding(self, input)
        if self.stock_class is nn.Embedding:
            return rows
        # The scaled embeddings of Gemma and BART.
        scale: Any = self.embed_scale
        return rows * (scale.to(rows.dtype) if isinstance(scale, Tensor) else scale)

    def _apply(self, fn: Conversion, recurse: bool = True) -> Any:
        self.dtype = destination(fn, self.dtype, self.weight.device)[0]
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return f"{nn.Embedding.extra_repr(self)}, format={self.format_name}"
