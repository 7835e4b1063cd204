"""What a back end is handed for one pass through a stack: the new tokens of several sequences, end to end.

The caller has checked every shape and reserved room in every state, and afterwards adds the tokens to the states'
lengths. Dtypes and strides are as the caller had them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..state import KVState, RecurrentState


@dataclass(slots=True, eq=False)
class Segment:
    """One sequence's share of a step."""

    tokens: int
    states: tuple[KVState, ...] = ()  # One for each of the stack's `attentions`. Without them nothing is remembered.
    rotaries: tuple[tuple[Tensor, Tensor], ...] = ()  # RoPE's cos and sin as [rows..., rotary_dim], by kind.
    rotary_row: int = 0  # The row of the first new token.
    visible: Tensor | None = None  # One bool for each of the sequence's first tokens: false for stored padding.
    # Bools or additive floats, as [heads or 1, tokens or 1, keys in view]. A mask replaces the rules of the op.
    mask: Tensor | None = None
    cross_mask: Tensor | None = None
    source_tokens: int = 0  # How many rows of the step's source are this sequence's.
    recurrent_states: tuple[RecurrentState, ...] = ()  # One for each of the stack's `recurrents`, or none.


class SharedSegments(list[Segment]):
    """Segments that go through one stack after another. Only their states change, for others of the same lengths."""

    native: Any = None  # What the native core has been told of them.


class Step(NamedTuple):
    segments: Sequence[Segment]
    x: Tensor | None = None  # [tokens..., width], for a stack with no embedding.
    ids: Sequence[int] = ()
    logit_tokens: Sequence[int] = ()  # The tokens whose logits are wanted, counted through the step.
    source: Tensor | None = None  # [source tokens, source width], for cross attention.
    mlp_row_scale: Tensor | None = None  # [tokens], which multiplies the output of each MLP.
    layer_inputs: Tensor | None = None  # [tokens, columns], unless the stack makes them itself.


def check_ids(ids: Sequence[int], vocabulary: int) -> None:
    if (low := min(ids)) < 0 or max(ids) >= vocabulary:
        raise IndexError(f"Token id {low if low < 0 else max(ids)} is outside the vocabulary of {vocabulary}.")
