"""Runs a check of our own where the caller's torch settings neither affect it nor see it."""

import contextlib
import threading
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
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]
