"""Runs a check of our own where the caller's torch settings neither affect it nor see it."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .openmp import keep_to_this_thread

Result = TypeVar("Result")


@torch.inference_mode()
def _on_the_host(work: Callable[[], Result]) -> Result:
    # `set_default_tensor_type` reaches every thread. A device context slows each operation, so it is not the rule.
    with contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
        return work()


def _join(thread: threading.Thread) -> None:
    """Before Python 3.13 a joined thread still has its native destructors to run, and MKL's takes a lock.

    A child that is forked meanwhile would wait for that lock for ever.
    """
    thread.join()
    deadline = time.monotonic() + 5  # A debugger may keep a dead thread in the list.
    while os.path.exists(f"/proc/self/task/{thread.native_id}") and time.monotonic() < deadline:
        time.sleep(1e-4)


def isolated(work: Callable[[], Result]) -> Result:
    """Calls `work` on a thread of its own, and waits for it.

    torch keeps autocast, inference mode, the default device, dispatch and function modes and tracers for each thread.
    """
    results: list[Any] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            keep_to_this_thread()
            results.append(_on_the_host(work))
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=run, name="ipex_lowbit check")
    try:
        thread.start()
    except RuntimeError:  # Python starts no thread while it shuts down.
        return _on_the_host(work)
    _join(thread)
    if errors:
        raise errors.pop()
    return results[0]
