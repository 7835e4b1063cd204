"""The threads beside the event loop: one runs the model, and one prepares requests."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import torch

from ..backends.cpu.openmp import keep_to_this_thread

Result = TypeVar("Result")
_SECONDS_BETWEEN_LOOKS = 0.1  # Python runs a signal's handler only when the main thread wakes.
_PREPARER_STACK_BYTES = 64 << 20  # Compiling the deepest schema that the limits allow takes several megabytes.


def _settle(future: "Future[Result]", work: Callable[[], Result]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)


class Worker:
    """Only the thread that loaded the model runs it. A second one would bring a second pool of OpenMP threads."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._preparer = ThreadPoolExecutor(1, "ipex_lowbit prepare", keep_to_this_thread)
        usual = threading.stack_size(_PREPARER_STACK_BYTES)
        self._preparer.submit(int).result()  # This starts its thread.
        threading.stack_size(usual)

    def post(self, job: Callable[[], None]) -> None:
        """Has the model's thread do a job that cannot fail, after those that were posted before it."""
        self._jobs.put(job)

    async def run(self, work: Callable[..., Result], *args: Any) -> Result:
        future: Future[Result] = Future()
        self.post(partial(_settle, future, partial(work, *args)))
        return await asyncio.wrap_future(future)

    async def prepare(self, work: Callable[..., Result], *args: Any) -> Result:
        """Tokenizing and decoding files take too long for the event loop, and a tokenizer serves one thread only."""
        return await asyncio.wrap_future(self._preparer.submit(work, *args))

    @torch.no_grad()
    def work_while(self, is_needed: Callable[[], bool]) -> None:
        while is_needed():
            with contextlib.suppress(Empty):
                self._jobs.get(timeout=_SECONDS_BETWEEN_LOOKS)()
        self._preparer.shutdown(cancel_futures=True)
