"""The OpenMP runtime that torch loaded, which the core shares."""

import contextlib
import ctypes
import functools
import os
import sys
from typing import Any

import torch

from ...torch_internals import extension_path

_WINDOWS_RUNTIMES = ("libiomp5md.dll", "libomp.dll", "libomp140.x86_64.dll", "libomp140.aarch64.dll")
# Each function of csrc/openmp.h, and the entry points that it takes. LLVM's runtime has GNU's as well as its own.
_ENTRY_POINTS = {
    "lb_use_llvm_openmp": ("__kmpc_fork_call", "__kmpc_push_num_threads", "__kmpc_global_thread_num"),
    "lb_use_gnu_openmp": ("GOMP_parallel", "omp_get_thread_num"),
}


class _SymbolInfo(ctypes.Structure):
    """This is the `Dl_info` of dlfcn.h."""

    _fields_ = (
        ("path", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def runtimes() -> list[ctypes.CDLL]:
    """Returns the loaded libraries that expose OpenMP's functions, in the order in which torch's calls find them."""
    if sys.platform == "win32":
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.restype = ctypes.c_void_p
        libraries = [ctypes.CDLL(name, handle=handle) for name in _WINDOWS_RUNTIMES if (handle := find(name))]
    elif sys.platform == "darwin":
        libraries = [ctypes.CDLL(extension_path()), ctypes.CDLL(None)]
    else:  # The global scope comes first, which is how LD_PRELOAD gives torch another runtime.
        libraries = [ctypes.CDLL(None), ctypes.CDLL(extension_path())]
    return [each for each in libraries if hasattr(each, "omp_set_num_threads")]


def _library_of(function: Any) -> ctypes.CDLL:
    """Opens the library that defines a function. A wider scope could mix the entry points of two runtimes."""
    info = _SymbolInfo()
    if not ctypes.CDLL(None).dladdr(function, ctypes.byref(info)):
        raise OSError(f"no library defines {function.__name__}")
    return ctypes.CDLL(os.fsdecode(info.path))


@functools.cache
def torch_runtime() -> ctypes.CDLL | None:
    """Returns the one library that starts torch's parallel regions, if there is any."""
    for scope in runtimes():
        for name in ("GOMP_parallel", "__kmpc_fork_call"):
            if hasattr(scope, name):
                return scope if sys.platform == "win32" else _library_of(getattr(scope, name))
    return None


def share_with(core: ctypes.CDLL) -> None:
    """Makes the core run on torch's threads. Without a runtime it stays on the calling thread."""
    runtime = torch_runtime()
    for setter, names in _ENTRY_POINTS.items():
        if all(hasattr(runtime, name) for name in names):
            getattr(core, setter)(*(getattr(runtime, name) for name in names))
            return


def keep_to_this_thread() -> None:
    """Makes torch's operations serial on the calling thread. `torch.set_num_threads` would reach other threads too."""
    torch.get_num_threads()  # A thread's first call takes over the process's setting, which would undo what follows.
    for runtime in runtimes():
        runtime.omp_set_num_threads(1)
        with contextlib.suppress(AttributeError):
            runtime.MKL_Set_Num_Threads_Local(1)
