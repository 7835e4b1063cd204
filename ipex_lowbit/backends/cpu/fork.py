"""Makes it safe to fork a process that has used torch or the core.

GNU OpenMP keeps a pool of threads for each thread that has run a parallel region. A forked child inherits the pool
without its threads, and would wait for them for ever. So the pool is shut down before a fork, and each process starts a
new one when it next needs it. The runtimes of LLVM and Intel see to forks themselves.
"""

import ctypes
import os
from pathlib import Path

import torch

from .openmp import runtimes

_PAUSE_SOFT = 1
_FORKED_WITHOUT_EXEC = 0x40  # This is Linux's PF_FORKNOEXEC.


def _was_forked() -> bool:
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


class _ForkGuard:
    def __init__(self) -> None:
        self.runtimes = [each for each in runtimes() if not hasattr(each, "__kmpc_fork_call")]
        self.may_have_dead_pool = _was_forked()
        self.pool_survives = False

    def before(self) -> None:
        # A worker that was forked before this package was imported may hold a dead pool already. It then works only
        # on one thread, as its children will, and shutting that pool down would never return.
        if self.may_have_dead_pool and torch.get_num_threads() == 1:
            self.pool_survives = True
        else:
            self.pool_survives = not all(map(_shut_down_pool, self.runtimes))

    def after_in_child(self) -> None:
        self.may_have_dead_pool = self.pool_survives
        if self.pool_survives:
            torch.set_num_threads(1)


def _shut_down_pool(runtime: ctypes.CDLL) -> bool:
    """Shuts down the runtime's thread pool, and returns whether it could. Before gcc 9 it cannot."""
    return hasattr(runtime, "omp_pause_resource_all") and runtime.omp_pause_resource_all(_PAUSE_SOFT) == 0


def guard_forks() -> None:
    if hasattr(os, "register_at_fork"):
        guard = _ForkGuard()
        os.register_at_fork(before=guard.before, after_in_child=guard.after_in_child)
