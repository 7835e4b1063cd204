"""One run of the model over one prompt, as the model's thread sees it."""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ...engine import Opening
from ...hf.generation.stepwise import Inputs
from ..errors import Abandoned
from .decoding import TextStream, Vocabulary
from .fields import GenerationBody
from .grammars import Grammar

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


class Prompt(NamedTuple):
    ids: list[int]
    opening: Opening | None = None  # For the engine, the part with images.
    inputs: Inputs | None = None  # For a model without the engine, what the processor made of a prompt with images.


class Logprob(NamedTuple):
    data: bytes
    value: float
    alternatives: tuple["Logprob", ...] = ()


class Piece(NamedTuple):
    """What one new token adds to the text. That is nothing while the text is held back."""

    token: int
    text: str
    logprob: Logprob | None
    finish_reason: str | None


@dataclass
class TextTask:
    prompt: Prompt
    body: GenerationBody
    choice: int
    max_tokens: int
    top_logprobs: int | None = None
    grammar: Grammar | None = None
    starts_text: bool = True  # Otherwise it continues the prompt's text, and a first space matters.
    shown_tokens: Collection[int] = ()  # The special tokens that appear in the text.
    is_read_at_once: bool = True  # Otherwise the pieces are handed over together at the end.


@dataclass(eq=False)
class Generation:
    """Turns a task's tokens into pieces, which the event loop reads from `queue`."""

    task: TextTask
    vocabulary: Vocabulary
    end_tokens: Collection[int]
    queue: asyncio.Queue[list[Piece] | Exception] = field(default_factory=asyncio.Queue)
    start: float = field(default_factory=time.perf_counter)
    cached_tokens: int = 0
    count: int = 0
    is_wanted: bool = True

    def __post_init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._text, self._pieces = TextStream(self.task.body.stop), list[Piece]()

    def note_logits(self, ids: Tensor, logits: Tensor) -> Tensor:
        """A logits processor that changes nothing."""
        self._logprobs = logits[0].log_softmax(-1).clamp(min=_LOWEST_LOGPROB).cpu()
        return logits

    def _logprob(self, token: int, data: bytes, top: int) -> Logprob:
        values, tokens = (each.tolist() for each in self._logprobs.topk(min(top, len(self._logprobs))))
        spellings = (data if each == token else self.vocabulary[each] for each in tokens)
        return Logprob(data, float(self._logprobs[token]), tuple(map(Logprob, spellings, values)))

    def _is_hidden(self, token: int) -> bool:
        """A special token is no text, unless a parser or a stop string looks for it."""
        name = self.vocabulary.special.get(token)
        return (
            name is not None
            and token not in self.task.shown_tokens
            and not any(name in stop for stop in self.task.body.stop)
        )

    def check_wanted(self) -> None:
        if not self.is_wanted:
            raise Abandoned

    def add(self, token: int) -> list[Piece]:
        """Returns the pieces that are to be handed over now."""
        task, self.count = self.task, self.count + 1
        is_end = token in self.end_tokens and not (task.body.ignore_eos and task.grammar is None)
        is_hidden = is_end or self._is_hidden(token)
        data = self.vocabulary.as_first(token) if task.starts_text and self.count == 1 else self.vocabulary[token]
        is_full = self.count >= task.max_tokens
        text = self._text.add(b"" if is_hidden else data, is_end or is_full)
        reason = "stop" if is_end or self._text.has_stopped else "length" if is_full else None
        logprob = None if task.top_logprobs is None or is_end else self._logprob(token, data, task.top_logprobs)
        self._pieces.append(Piece(token, text, logprob, reason))
        if reason is None and not task.is_read_at_once:
            return []
        pieces, self._pieces = self._pieces, []
        return pieces
