"""What a back end runs in one call: a single layer, or a whole language model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .collectives import Ranks
from .feed_forward import MLP, Experts
from .layer import Layer
from .mixers import Attention, Recurrent
from .norm import Norm
from .projections import base_of, features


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
    logit_divisor: float = 1
    adds_positions: bool = False  # A segment's first cos holds position embeddings, which are added to the tokens'.
    layer_inputs: Callable[[Sequence[int]], Tensor] | None = None  # Makes a step's `layer_inputs` from its token ids.

    @cached_property
    def ops(self) -> list[Any]:
        return [op for layer in self.layers for op in layer.ops]

    @cached_property
    def ranks(self) -> Ranks | None:
        """The ranks that hold the other shards, if any sublayer is one."""
        sublayers = (each for layer in self.layers for each in layer.sublayers)
        return next((each.summed_over for each in sublayers if each.summed_over is not None), None)

    @property
    def has_collectives(self) -> bool:
        """Whether a step waits for other ranks. An attention with `split_norms` is always a shard."""
        return self.ranks is not None

    @property
    def device(self) -> torch.device:
        op = self.ops[0]
        return (op.down if isinstance(op, Experts) else base_of(op.linear_groups[0][0]).weight).device

    @cached_property
    def state_numbers(self) -> dict[Attention, int]:
        """Which of a sequence's key-value states each attention uses. One that borrows uses its lender's."""
        numbers: dict[Attention, int] = {}
        lent: dict[str | None, int] = {}
        for op in (op for op in self.ops if isinstance(op, Attention)):
            following = max(numbers.values(), default=-1) + 1
            numbers[op] = lent[op.shared_as] = lent.get(op.shared_as, following) if op.borrowed_heads else following
        return numbers

    @cached_property
    def attentions(self) -> list[Attention]:
        """A sequence has one key-value state for each of these."""
        owners: dict[int, Attention] = {}
        for op, number in self.state_numbers.items():
            owners.setdefault(number, op)
        return list(owners.values())

    @cached_property
    def recurrents(self) -> list[Recurrent]:
        """A sequence has one recurrent state for each of these."""
        return [op for op in self.ops if isinstance(op, Recurrent)]

    @cached_property
    def layer_input_columns(self) -> dict[MLP, slice]:
        """The MLPs that take a layer's input find theirs side by side in a step's `layer_inputs`."""
        columns, end = {}, 0
        for op in (op for op in self.ops if isinstance(op, MLP) and op.takes_layer_input):
            columns[op] = slice(end, end := end + features(op.down)[1])
        return columns

    def rotary_kind(self, layer_number: int) -> int:
        return self.rotary_kinds[layer_number] if self.rotary_kinds else 0
