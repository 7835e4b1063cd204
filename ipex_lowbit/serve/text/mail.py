"""Carries pieces and errors from the model's thread to the event loop."""

import contextlib
import time

from .generation import Generation, Piece

_Letter = tuple[Generation, list[Piece] | Exception]
_SECONDS_APART = 0.05


def _hand_out(letters: list[_Letter]) -> None:
    for generation, item in letters:
        generation.queue.put_nowait(item)


class Mail:
    """Waking the event loop and the clients stalls a core of the model's, so the middle of an answer goes in bursts."""

    def __init__(self) -> None:
        self._letters: list[_Letter] = []
        self._due = 0.0

    def add(self, generation: Generation, item: list[Piece] | Exception) -> None:
        self._letters.append((generation, item))
        if isinstance(item, Exception) or item[-1].finish_reason or generation.count == 1:
            self._due = 0

    def deliver(self) -> None:
        if letters := self._letters:
            self._letters, self._due = [], time.monotonic() + _SECONDS_APART
            with contextlib.suppress(RuntimeError):  # The event loop has closed.
                letters[0][0].loop.call_soon_threadsafe(_hand_out, letters)

    def deliver_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.deliver()
