"""The memory that a sequence carries from one step to the next."""

from .kv import KVState, SlidingWindowState, new_state
from .recurrent import RecurrentState
from .size import StateSize

__all__ = ["KVState", "RecurrentState", "SlidingWindowState", "StateSize", "new_state"]
