"""Loads the native core and picks its instruction set."""

import ctypes
import functools
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ...errors import FallbackWarning, unknown
from ...torch_internals import is_jit_tracing
from .. import verification
from . import abi, header, openmp, self_test
from .functions import Core

LEVEL_VARIABLE = "IPEX_LOWBIT_CPU"
PATH = Path(__file__).with_name("_core.pyd" if sys.platform == "win32" else "_core.so")


@functools.cache
def cores() -> dict[str, Core]:
    """Each level that this build can run on this CPU, lowest first. Raises `OSError` without a usable library."""
    library = ctypes.CDLL(str(PATH))
    if library.lb_abi_version() != header.VERSION or header.built_layout(library) != header.declared_layout():
        raise OSError(f"{PATH} was built from another version of the sources")
    openmp.share_with(library)
    levels = library.lb_levels()
    return {name: Core(library, name) for number, name in enumerate(header.LEVELS) if levels >> number & 1}


def _once(choose: Callable[[], Core | None]) -> Callable[[], Core | None]:
    """Like `functools.cache`, but threads that arrive together wait for one result."""
    chosen: list[Core | None] = []

    @functools.wraps(choose)
    def first_choice() -> Core | None:
        if not chosen:
            with verification.lock:
                if not chosen:
                    chosen.append(choose())
        return chosen[0]

    return first_choice


@_once
def core() -> Core | None:
    """The highest level that is allowed and passes its self-test, or None for the torch back end."""
    ceiling = os.environ.get(LEVEL_VARIABLE) or header.LEVELS[-1]
    if ceiling == "torch":
        return None
    if ceiling not in header.LEVELS:
        raise unknown(f"{LEVEL_VARIABLE} value", ceiling, [*header.LEVELS, "torch"])
    try:
        available = cores()
    except OSError as error:
        message = (
            f"The native core is missing ({error}), so the much slower torch back end runs. "
            "Install a wheel of ipex-lowbit, or install a C++17 compiler and reinstall it with pip's --no-deps."
        )
        warnings.warn(message, FallbackWarning, stacklevel=3)
        return None
    if openmp.torch_runtime() is None:
        message = "This build of torch has no OpenMP runtime that the native core can share, so that uses one thread."
        warnings.warn(message, FallbackWarning, stacklevel=3)
    for name in reversed(header.LEVELS[: header.LEVELS.index(ceiling) + 1]):
        if name in available:
            if not (problem := self_test.failure(available[name])):
                return available[name]
            warnings.warn(
                f"The {name} kernels failed their self-test ({problem}) and are not used.",
                FallbackWarning,
                stacklevel=3,
            )
    return None


def serves(tensor: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether native code can take this tensor, to give results of `dtype`. A tracer would not see the call."""
    plain = type(tensor) in abi.PLAIN and tensor.is_cpu and (dtype or tensor.dtype) in header.DTYPES
    return plain and not is_jit_tracing() and not torch.compiler.is_compiling() and core() is not None
