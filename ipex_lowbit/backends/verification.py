"""A fast path that this project could not run on the user's device is compared with the reference before it is used."""

import os
import threading
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import FallbackWarning

# Sixteen-bit results are within 1e-3, of their norm and of their largest element. A wrong layout, sign or scale is far
# outside this.
_TOLERANCE = 1e-2
lock = threading.RLock()  # Held while a self-test runs.
verdicts: dict[tuple[str, torch.device], str | None] = {}  # What went wrong with each path tried so far, if anything.

Comparison = Callable[[], list[tuple[Tensor, Tensor]]]


def _renew_lock() -> None:
    """The thread that held the lock at a fork does not exist in the child."""
    global lock
    lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def sample(*shape: int) -> Tensor:
    """Fixed test data on the host. The caller's random state is left alone."""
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
    except Exception as error:  # A missing op, a failed compile, a driver fault: all mean the same here.
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
    return None


def verified(path: str, device: torch.device, compare: Comparison) -> bool:
    """`compare` gives pairs of results and expected results. It runs once for each path and device."""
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
