"""Generation without transformers: one step over a ragged batch, the sampler, and the scheduler."""

from .engine import DecodeBatch, Engine, Feed, Sequence, State
from .history import TokenHistory
from .sampler import Sampler
from .scheduler import Request, Scheduler

__all__ = ["DecodeBatch", "Engine", "Feed", "Request", "Sampler", "Scheduler", "Sequence", "State", "TokenHistory"]
