"""Triton kernels for what is bound by bandwidth and has no stock op. They compute in float32."""

from .attention import attend
from .matmul import dequantize, gemv, lookup
from .write import rotate_and_write

__all__ = ["attend", "dequantize", "gemv", "lookup", "rotate_and_write"]
