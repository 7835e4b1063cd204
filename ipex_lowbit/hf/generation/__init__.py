"""`generate()` and `generate_batch()` over the engine. Their arguments, callbacks and results stay transformers'."""

from .batch import generate_batch
from .entry import decode, generate

__all__ = ["decode", "generate", "generate_batch"]
