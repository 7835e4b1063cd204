"""Compares every kernel of one instruction set with plain torch, before any of them is used."""

import contextlib
import threading

import torch

from ..functions import Core
from ..openmp import keep_to_this_thread
from . import blocks, matrices
from .samples import Mismatch, Samples


@torch.inference_mode()
def _run(core: Core) -> str | None:
    samples = Samples()
    try:
        # `set_default_tensor_type` reaches every thread. A device context slows each operation, so it is not the rule.
        with contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
            matrices.check(core, samples)
            blocks.check(core, samples)
    except Mismatch as mismatch:
        return str(mismatch)
    return None


def failure(core: Core) -> str | None:
    """The first kernel that is wrong, if any is.

    The test has a thread of its own. torch keeps autocast, inference mode, the default device, dispatch and function
    modes and tracers for each thread, so the caller's neither apply to the test nor see it.
    """
    outcome: list[str | BaseException | None] = []

    def run() -> None:
        try:
            keep_to_this_thread()
            outcome.append(_run(core))
        except BaseException as error:
            outcome.append(error)

    thread = threading.Thread(target=run, name="ipex_lowbit self-test")
    try:
        thread.start()
    except RuntimeError:  # Python starts no thread while it shuts down.
        return _run(core)
    thread.join()
    if isinstance(outcome[0], BaseException):
        raise outcome[0]
    return outcome[0]
