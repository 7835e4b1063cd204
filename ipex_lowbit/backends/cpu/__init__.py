"""The native CPU back end."""

from .abi import DTYPES
from .block import NativeBlock
from .fork import guard_forks
from .library import core, serves
from .linear import dense_linear, embedding, linear, quantize

__all__ = ["DTYPES", "NativeBlock", "core", "dense_linear", "embedding", "linear", "quantize", "serves"]

guard_forks()
