"""The memory that a sequence carries from one step to the next."""

from .kv import KVState, SlidingWindowState, new_state
from .recurrent import RecurrentState

__all__ = ["KVState", "RecurrentState", "SlidingWindowState", "new_state"]
