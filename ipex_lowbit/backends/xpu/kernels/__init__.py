"""Triton kernels for what is bound by bandwidth or by launches. They compute in float32."""

from .activation import activate
from .attention import attend_to_new, write_and_attend
from .experts import combine, route
from .launcher import count_to
from .matmul import dequantize, gemm, gemv, lookup
from .recurrent import convolve, delta_rule
from .repacked import int4_gemv, int4_lookup, int8_gemv
from .residual import add_and_normalize

__all__ = [
    "activate",
    "add_and_normalize",
    "attend_to_new",
    "combine",
    "convolve",
    "count_to",
    "delta_rule",
    "dequantize",
    "gemm",
    "gemv",
    "int4_gemv",
    "int4_lookup",
    "int8_gemv",
    "lookup",
    "route",
    "write_and_attend",
]
