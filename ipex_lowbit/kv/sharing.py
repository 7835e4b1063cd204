"""Keys and values that one layer lends to later ones within a forward, as a pair of tensors in a dict."""

from typing import Any

from torch import Tensor

from ..errors import Unsupported
from ..spec import Attention
from ..state import KVState, new_state
from ..state.codecs import default_codec


class _Lent(tuple[Tensor, Tensor]):
    """The pair, with the states that its first fused borrower has made of it."""

    states: list[KVState]


def borrowed_states(shared: Any, op: Attention, x: Tensor) -> list[KVState]:
    """For each row of `x`, a state whose last keys are those of the row's tokens, and are not yet counted."""
    pair = shared.get(op.shared_as) if hasattr(shared, "get") else None
    if not isinstance(pair, tuple) or len(pair) != 2 or pair[0].shape != pair[1].shape or pair[0].ndim != 4:
        raise Unsupported("it is given no keys and values to borrow")
    (batch, heads, count, head_dim), tokens = pair[0].shape, x.shape[1]
    if (batch, heads, head_dim) != (len(x), op.kv_heads, op.head_dim) or count < tokens or pair[0].device != x.device:
        raise Unsupported("the keys and values that it borrows do not match its queries")
    if pair[0].requires_grad or pair[1].requires_grad:
        raise Unsupported("gradients are required")
    if not isinstance(pair, _Lent):
        pair = _Lent(pair)
        pair.states = [new_state(default_codec(x.dtype, True), heads, head_dim, x.device, None, None) for _ in x]
        for state, keys, values in zip(pair.states, *pair, strict=True):
            state.reserve(count)
            state.write(keys, values)
        shared[op.shared_as] = pair
    for state in pair.states:
        state.length = count - tokens
    return pair.states
