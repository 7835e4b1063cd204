"""Generation without transformers: one step over a ragged batch, the sampler, and the scheduler."""

from .engine import DecodeBatch, Engine, Feed, Sequence, State
from .history import TokenHistory
from .request import Opening, Request
from .sampler import Sampler
from .scheduler import Scheduler

__all__ = [
    "DecodeBatch",
    "Engine",
    "Feed",
    "Opening",
    "Request",
    "Sampler",
    "Scheduler",
    "Sequence",
    "State",
    "TokenHistory",
]
