"""The memory that a sequence carries from one step to the next."""

from .kv import KVState, SlidingWindowState, new_state

__all__ = ["KVState", "SlidingWindowState", "new_state"]
