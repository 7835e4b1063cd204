"""The native CPU back end."""

from .draw import draw
from .fork import guard_forks
from .header import DTYPES
from .library import core, serves
from .linear import dense_linear, embedding, linear, quantize
from .runner import NativeRunner

__all__ = ["DTYPES", "NativeRunner", "core", "dense_linear", "draw", "embedding", "linear", "quantize", "serves"]

guard_forks()
