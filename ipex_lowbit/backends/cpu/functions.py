"""The exported functions of csrc/api.h, bound to one instruction set."""

import ctypes
import functools
from ctypes import POINTER, c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from . import abi, header

_SIGNATURES = {
    "step": (c_int64, POINTER(header.Stack), POINTER(header.Step), c_int64),
    "linear": (c_int64, POINTER(header.Linear), c_void_p, c_void_p, c_int64, c_int64),
    "quantize": (c_int64, POINTER(header.Linear), c_void_p, c_int64, c_void_p),
    "gather": (c_int64, POINTER(header.Linear), c_void_p, c_void_p, c_int64, c_void_p, c_int64),
    "draw": (c_int64, POINTER(header.Draw)),
    "read_rate": (c_double, c_void_p, c_int64),
    "multiply_rate": (c_double,),
}


def _checked_rate(rate: Any, *_: Any) -> Any:
    if rate < 0:
        abi.check(int(rate))
    return rate


class Core:
    """The library at one instruction set. Each function takes the thread count first, and releases the GIL.

    The kernels return a status for `abi.check`. The two rates raise.
    """

    def __init__(self, library: ctypes.CDLL, level_name: str) -> None:
        self.level_name = level_name

        def bind(name: str) -> functools.partial:
            function, (result, *arguments) = getattr(library, f"lb_{name}"), _SIGNATURES[name]
            function.restype, function.argtypes = result, [c_int64, c_int64, *arguments]
            if result is c_double:
                function.errcheck = _checked_rate
            return functools.partial(function, header.LEVELS.index(level_name))

        self.step, self.linear, self.quantize, self.gather, self.draw, *rates = map(bind, _SIGNATURES)
        self.read_rate, self.multiply_rate = rates

    def multiply(self, matrix: header.Linear, rows: int, x: Tensor) -> Tensor:
        """Multiplies contiguous [..., cols] activations by a matrix of `rows`."""
        y = x.new_empty(*x.shape[:-1], rows)
        if count := y.numel():
            threads, dtype = torch.get_num_threads(), header.DTYPES[x.dtype]
            abi.check(self.linear(threads, matrix, abi.address(x), y.data_ptr(), dtype, count // rows))
        return y
