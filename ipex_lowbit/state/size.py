"""How much memory a sequence's states need."""

from collections import Counter
from collections.abc import Iterable

from .kv import KVState
from .recurrent import RecurrentState


class StateSize:
    """From a text's length to its bytes, with the quarter by which a full buffer grows."""

    def __init__(self, states: Iterable[KVState | RecurrentState], longest_step: int) -> None:
        self._fixed, self._token_bytes = 0, Counter[int | None]()  # The latter by the most tokens that are held.
        for state in states:
            if isinstance(state, KVState):
                self._token_bytes[state.window and state.window + longest_step] += state.token_bytes * 5 // 4
            else:
                self._fixed += state.snapshots.nbytes

    def __call__(self, length: int) -> int:
        return self._fixed + sum(size * min(length, most or length) for most, size in self._token_bytes.items())
