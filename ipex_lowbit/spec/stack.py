"""What a back end runs in one call: a single layer, or a whole language model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .layer import Attention, Layer, Norm


@dataclass(frozen=True, eq=False)
class Stack:
    """Layers in order. A whole language model also has an embedding and a head, and takes token ids to logits."""

    layers: Sequence[Layer]
    rotary_kinds: Sequence[int] = ()  # For each layer, which table of RoPE's angles it uses. By default the first.
    embedding: Any = None
    embedding_scale: float = 1
    dtype: torch.dtype = torch.float32  # The dtype of the embedding's output.
    final_norm: Norm | None = None
    head: Any = None
    logit_softcap: float | None = None

    @property
    def attentions(self) -> list[Attention]:
        """A sequence has one state for each of these."""
        return [each.op for layer in self.layers for each in layer.attentions]

    def rotary_kind(self, layer_number: int) -> int:
        return self.rotary_kinds[layer_number] if self.rotary_kinds else 0
