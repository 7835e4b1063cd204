"""KV caches that are written in place and read directly by the attention kernels."""

from .cache import DynamicFp8Cache, DynamicInt4Cache, DynamicInt8Cache, DynamicNormalCache, LowBitCache, cache_bytes
from .layer import KVLayer

__all__ = [
    "DynamicFp8Cache",
    "DynamicInt4Cache",
    "DynamicInt8Cache",
    "DynamicNormalCache",
    "KVLayer",
    "LowBitCache",
    "cache_bytes",
]
