"""The OpenMP runtime that torch loaded, which the core shares."""

import contextlib
import ctypes
import sys

import torch

from ...torch_internals import extension_path


def runtimes() -> list[ctypes.CDLL]:
    """Returns the libraries that expose OpenMP's functions: the process's global scope, and torch's own."""
    if sys.platform == "win32":
        return []
    libraries = (ctypes.CDLL(None), ctypes.CDLL(extension_path()))
    return [each for each in libraries if hasattr(each, "omp_set_num_threads")]


def keep_to_this_thread() -> None:
    """Makes torch's operations serial on the calling thread. `torch.set_num_threads` would reach other threads too."""
    torch.get_num_threads()  # A thread's first call takes over the process's setting, which would undo what follows.
    for runtime in runtimes():
        runtime.omp_set_num_threads(1)
        with contextlib.suppress(AttributeError):
            runtime.MKL_Set_Num_Threads_Local(1)
