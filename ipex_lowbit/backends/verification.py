"""Compares each fast path with the reference before its first use, since this project could not test every device."""

import os
import threading
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import FallbackWarning

# Sixteen-bit results are within 1e-3, relative both to their norm and to their largest element. A wrong layout, sign or
# scale is far outside this tolerance.
_TOLERANCE = 1e-2
lock = threading.RLock()  # This lock is held while a self-test runs, and while GPU weights are repacked or used.
# This maps each path and device tried so far to what went wrong, or to None.
verdicts: dict[tuple[str, torch.device], str | None] = {}

Comparison = Callable[[], list[tuple[Tensor, Tensor]]]


def _renew_lock() -> None:
    """Replaces the lock in a forked child, where the thread that held it does not exist."""
    global lock
    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def sample(*shape: int) -> Tensor:
    """Returns fixed test data on the host, and leaves the caller's random state alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float32, device="cpu")


def _problem(compare: Comparison) -> str | None:
    try:
        with torch.no_grad():
            for got, expected in compare():
                got, expected = got.cpu().float(), expected.cpu().float()
                if got.shape != expected.shape:
                    return f"its result has the shape {tuple(got.shape)}, not {tuple(expected.shape)}"
                off = (got - expected).abs()
                error = float(torch.maximum(off.norm() / expected.norm(), off.max() / expected.abs().max()))
                if not error <= _TOLERANCE:
                    return f"its result is off by {error:.1e}"
    except Exception as error:  # A missing op, a failed compile and a driver fault all rule the path out.
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
    return None


def verified(path: str, device: torch.device, compare: Comparison) -> bool:
    """Returns whether a path passes its self-test, which runs once for each path and device.

    `compare` returns pairs of results and expected results.
    """
    if (path, device) not in verdicts:
        with lock:
            if (path, device) not in verdicts:
                problem = verdicts[path, device] = _problem(compare)
                if problem:
                    warnings.warn(
                        f"{path} failed its self-test on {device} ({problem}). A slower path runs.",
                        FallbackWarning,
                        stacklevel=2,
                    )
    return verdicts[path, device] is None


def failures(device: torch.device) -> list[str]:
    return [
        f"{path} failed its self-test: {problem}"
        for (path, where), problem in verdicts.items()
        if problem and where == device
    ]
