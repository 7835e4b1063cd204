"""Compares each fast path with the reference before its first use, since this project could not test every device."""

import os
import re
import subprocess
import textwrap
import threading
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from ..errors import FallbackWarning

# Float16 results are within 1e-3 and bfloat16 ones within 8e-3, relative both to their norm and to their largest
# element. A wrong layout, sign or scale is far outside this tolerance.
_TOLERANCE = 1e-2
_COMPLAINT = re.compile(r"error|not found|no such file|cannot (find|open)", re.IGNORECASE)
_MOST_LINES, _LONGEST_LINE = 6, 600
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


def _text_of(error: BaseException) -> str:
    if not isinstance(error, subprocess.CalledProcessError):
        return str(error)
    program = error.cmd if isinstance(error.cmd, str) else error.cmd[0]
    outputs = (
        each.decode(errors="replace") if isinstance(each, bytes) else each for each in (error.stderr, error.output)
    )
    return "\n".join([f"{program} exited with {error.returncode}", *filter(None, outputs)])


def _summary(error: BaseException) -> str:
    """The first line of an error and of its causes, and the lines in which a compiler says what it lacks."""
    lines: list[str] = []
    cause: BaseException | None = error
    while cause is not None and len(lines) < 100:
        first, *rest = _text_of(cause).strip().splitlines() or [""]
        lines += [first, *filter(_COMPLAINT.search, rest)]
        cause = cause.__cause__
    # A line is cut between words, since a report could not tell half a path from other text.
    kept = list(dict.fromkeys(lines))[:_MOST_LINES]
    return " | ".join(textwrap.shorten(each, _LONGEST_LINE, break_on_hyphens=False) for each in kept)


def _problem(compare: Comparison, device: torch.device) -> str | None:
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            for got, expected in compare():
                got, expected = got.cpu().float(), expected.cpu().float()
                if got.shape != expected.shape:
                    return f"its result has the shape {tuple(got.shape)}, not {tuple(expected.shape)}"
                off = (got - expected).abs()
                error = float(torch.maximum(off.norm() / expected.norm(), off.max() / expected.abs().max()))
                if not error <= _TOLERANCE:
                    return f"its result is off by {error:.1e}"
    except Exception as error:  # A missing op, a failed compile and a driver fault all rule the path out.
        return f"{type(error).__name__}: {_summary(error)}"
    return None


def verified(path: str, device: torch.device, compare: Comparison, advice: str = "") -> bool:
    """Returns whether a path passes its self-test, which runs once for each path and device.

    `compare` returns pairs of results and expected results. The `advice` follows what went wrong.
    """
    if (path, device) not in verdicts:
        with lock:
            if (path, device) not in verdicts:
                verify_again(path, device, compare, advice)
    return verdicts[path, device] is None


def verify_again(path: str, device: torch.device, compare: Comparison, advice: str = "") -> bool:
    """Runs a self-test whatever the earlier verdict, for a path that is tested on each of its first uses."""
    problem = _problem(compare, device)
    verdicts[path, device] = problem = problem and f"{problem}{advice and '. '}{advice}"
    if problem:
        warnings.warn(
            f"{path} failed its self-test on {device} ({problem}). A slower path runs.", FallbackWarning, stacklevel=3
        )
    return not problem


def failures(device: torch.device) -> list[str]:
    return [
        f"{path} failed its self-test: {problem}"
        for (path, where), problem in verdicts.items()
        if problem and where == device
    ]
