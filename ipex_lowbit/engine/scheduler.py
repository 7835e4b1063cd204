"""Continuous batching: requests join and leave between steps, and a long prompt goes in chunks."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from ..backends.ranks import RankGroup
from .engine import Engine, Feed, Sequence, State
from .history import TokenHistory
from .sampler import Sampler


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampler: Sampler
    is_finished: Callable[[TokenHistory], bool]  # Asked after each new token.
    wants_logprobs: bool = False
    tokens: list[int] = field(default_factory=list)  # The new ones so far.
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False


class _Running:
    """A request with its state, and the chunks that it has yet to feed before its next token."""

    def __init__(self, request: Request, device: torch.device) -> None:
        self.request = request
        self.history = TokenHistory(torch.tensor([request.prompt], device=device))
        self.chunks: deque[list[int]] = deque()

    def start(self, states: list[State], most: int) -> None:
        """The chunks are equal, and depend on no other request. So neither do the bits of the logits."""
        self.sequence, text = Sequence(states), self.request.prompt + self.request.tokens
        self.sequence.furthest_position, count = len(text) - 1, -(-len(text) // most)
        self.chunks = deque(text[len(text) * n // count : len(text) * (n + 1) // count] for n in range(count))


class Scheduler:
    """In each step every running request gets a token, and prompts take what is left of `tokens_per_step`."""

    def __init__(
        self,
        engine: Engine,
        new_states: Callable[[], list[State]],
        max_running: int = 32,
        tokens_per_step: int = 512,
        restart_after: int | None = None,
    ) -> None:
        """A text that grows past `restart_after` tokens is run again from its start, as Phi-3's long RoPE needs."""
        if max_running < 1 or tokens_per_step < 1:
            raise ValueError("A scheduler needs room for at least one request and one token in each step.")
        self.engine, self.new_states, self.restart_after = engine, new_states, restart_after
        self.max_running, self.tokens_per_step = max_running, tokens_per_step
        self._ranks = cast(RankGroup | None, engine.stack.ranks)
        self._waiting: dict[Request, None] = {}
        self._running: dict[Request, _Running] = {}

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, request: Request) -> None:
        vocabulary = self.engine.stack.embedding.num_embeddings
        if not request.prompt:
            raise ValueError("A prompt is empty.")
        for token in request.prompt:
            if type(token) is not int or not 0 <= token < vocabulary:
                raise ValueError(f"A prompt holds {token!r:.40}, which is no token id from 0 to {vocabulary - 1}.")
        self._waiting[request] = None

    def remove(self, request: Request) -> None:
        """Drops a request, and frees its state."""
        self._waiting.pop(request, None)
        self._running.pop(request, None)

    def step(self) -> list[Request]:
        """Runs the model once. Returns the requests that got a token; those that have `finished` are gone."""
        batch = self._next_batch()
        if not batch:
            return []
        feeds = [Feed(each.sequence, each.chunks[0], logits=int(len(each.chunks) == 1)) for each in batch]
        logits = self.engine.step(feeds, separate_angles=True)
        for each in batch:
            if len(each.chunks.popleft()) > 1 and not each.chunks:
                each.sequence.trim()
        ready = [each for each in batch if not each.chunks]
        self._take_tokens(ready, logits)
        return [each.request for each in ready]

    def _next_batch(self) -> list[_Running]:
        running = self._running.values()
        batch = [each for each in running if len(each.chunks) == len(each.chunks[0]) == 1]
        prompts, room = deque(each for each in running if each not in batch), self.tokens_per_step - len(batch)
        decoding = len(batch)
        while prompts or (
            self._waiting and len(self._running) < self.max_running and (room > 0 or len(batch) == decoding)
        ):
            each = prompts.popleft() if prompts else self._admit()
            room -= len(each.chunks[0])
            if room < 0 and len(batch) > decoding:  # The first prompt always moves, or it could wait for ever.
                break
            batch.append(each)
        return batch

    def _admit(self) -> _Running:
        request = next(iter(self._waiting))
        running = _Running(request, self.engine.stack.embedding.weight.device)
        running.start(self.new_states(), self.tokens_per_step)
        self._running[request] = running
        del self._waiting[request]
        return running

    def _take_tokens(self, ready: list[_Running], logits: Tensor) -> None:
        """On a sharded model, rank 0 chooses the tokens, and a request ends once any rank finds it finished."""
        ranks = self._ranks if ready else None
        scores = [each.request.sampler.scores(each.history, logits[row : row + 1]) for row, each in enumerate(ready)]
        tokens = [each.request.sampler.choose(own)[0] for each, own in zip(ready, scores, strict=True)]
        for each, own, token in zip(ready, scores, tokens if ranks is None else ranks.first(tokens), strict=True):
            if each.request.wants_logprobs:
                each.request.logprobs.append(float(own.log_softmax(-1)[0, token]))
            each.request.tokens.append(token)
            each.history.append([token])
        ends = [each.request.is_finished(each.history) for each in ready]
        for each, is_finished in zip(ready, ends if ranks is None else ranks.any(ends), strict=True):
            if is_finished:
                each.request.finished = True
                self.remove(each.request)
            elif each.history.length - 1 == self.restart_after:
                each.start(self.new_states(), self.tokens_per_step)
            else:
                each.chunks.append(each.request.tokens[-1:])
