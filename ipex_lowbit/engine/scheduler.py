"""Continuous batching: requests join and leave between steps, and a long prompt goes in chunks."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar, cast

import torch
from torch import Tensor

from ..backends.ranks import RankGroup
from ..state import StateSize
from .engine import DecodeBatch, Engine, Feed, Sequence, State
from .history import TokenHistory
from .prefix_cache import Match, PrefixCache
from .request import SHORTEST_EXACT_CHUNK, Request, chunks_of

Result = TypeVar("Result")
_NO_MATCH = Match([], 0, 0)


class _Running:
    """A request with its state, and the chunks that it has yet to feed. It has neither until its prompt's turn."""

    sequence: Sequence

    def __init__(self, request: Request, device: torch.device, restart_after: int | None) -> None:
        self.request, self.is_decoding = request, False
        self.history = TokenHistory(torch.tensor([request.prompt], device=device))
        for token in request.tokens:
            self.history.append([token])
        self.chunks: deque[list[int]] = deque()
        # This names the text in the prefix cache. A text with long RoPE's other angles shares nothing with a short one.
        self.key = request.prompt + request.tokens
        if opening := request.opening:
            self.key[: opening.length] = [opening.digest] * opening.length
        if restart_after is not None and len(self.key) > restart_after:
            self.key[0] = ~self.key[0]
        self.offered = 0  # The prefix cache has been offered this many tokens.
        self.is_exact = True


class Scheduler:
    """In each step every running request gets a token, and prompts take what is left of `tokens_per_step`."""

    def __init__(
        self,
        engine: Engine,
        new_states: Callable[[], list[State]],
        max_running: int = 32,
        tokens_per_step: int = 512,
        restart_after: int | None = None,
        prefix_bytes: int = 0,
        state_bytes: int | None = None,
    ) -> None:
        """A text that grows past `restart_after` tokens is run again from its start, as Phi-3's long RoPE needs.

        The prefix cache may take `prefix_bytes`. When the running requests outgrow `state_bytes`, the newest waits.
        """
        if max_running < 1 or tokens_per_step < 1:
            raise ValueError("A scheduler needs room for at least one request and one token in each step.")
        self.engine, self.new_states, self.restart_after = engine, new_states, restart_after
        self.max_running, self.tokens_per_step, self.state_bytes = max_running, tokens_per_step, state_bytes
        self.state_size = StateSize(new_states(), tokens_per_step)
        keys_depend_on_length = engine.angles_vary and restart_after is None
        is_cached = prefix_bytes and not keys_depend_on_length
        self.prefixes = PrefixCache(prefix_bytes, bool(engine.stack.recurrents)) if is_cached else None
        self._ranks = cast(RankGroup | None, engine.stack.ranks)
        self.waiting: dict[Request, None] = {}
        self.running: dict[Request, _Running] = {}
        self._decoding: tuple[list[_Running], DecodeBatch] | None = None
        self._was_overtaken = False

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, request: Request) -> None:
        vocabulary = self.engine.stack.embedding.num_embeddings
        if not request.prompt:
            raise ValueError("A prompt is empty.")
        for token in request.prompt[request.opening.length if request.opening else 0 :]:
            if type(token) is not int or not 0 <= token < vocabulary:
                raise ValueError(f"A prompt holds {token!r:.40}, which is no token id from 0 to {vocabulary - 1}.")
        self.waiting[request] = None

    def remove(self, request: Request) -> None:
        """Drops a request, and frees its state."""
        self.waiting.pop(request, None)
        if self.running.pop(request, None):
            self._decoding = None

    def step(self) -> list[Request]:
        """Runs the model once. Returns the requests that got a token; those that have `finished` are gone."""
        self._admit()
        batch = self._next_batch()
        if not batch:
            return []
        logits, best = self._run(batch)
        ready = [each for each in batch if len(each.chunks) == 1]
        rows = {each: row for row, each in enumerate(ready)}
        fed = self._for_each(batch, self._count_chunk)
        return self._take_tokens({each: row for each, row in rows.items() if each in fed}, logits, best)

    def _for_each(self, batch: Iterable[_Running], work: Callable[[_Running], Result]) -> dict[_Running, Result]:
        """Leaves out the requests for which the work fails, if they take their own errors."""
        results = {}
        for each in batch:
            try:
                results[each] = work(each)
            except Exception as error:
                if each.request.on_error is None:
                    raise
                self.remove(each.request)
                each.request.on_error(error)
        return results

    def _fits(self, requests: list[Request], share: float) -> bool:
        if self.state_bytes is None or len(requests) < 2:
            return True
        return sum(self.state_size(each.length) for each in requests) <= share * self.state_bytes

    def _admit(self) -> None:
        while not self._fits(list(self.running), 1):
            self.remove(newest := next(reversed(self.running)))
            self.waiting = {newest: None} | self.waiting
        while self.waiting and len(self.running) < self.max_running:
            request = next(iter(self.waiting))
            if not self._fits([*self.running, request], 0.9):  # It should not have to leave again at once.
                return
            self._begin(request)
            del self.waiting[request]

    def _begin(self, request: Request) -> None:
        self.running[request] = _Running(request, self.engine.stack.embedding.weight.device, self.restart_after)

    def _next_batch(self) -> list[_Running]:
        batch = [each for each in self.running.values() if each.is_decoding]
        prompts = deque(each for each in self.running.values() if not each.is_decoding)
        if not prompts:
            return batch
        # Prompts go in their order of arrival, but every other step a far shorter one may overtake the first.
        left = {each: self._tokens_left(each) for each in prompts}
        shortest = min(prompts, key=left.__getitem__)
        self._was_overtaken = not self._was_overtaken and left[prompts[0]] > max(
            2 * left[shortest], self.tokens_per_step
        )
        if self._was_overtaken:
            prompts.remove(shortest)
            prompts.appendleft(shortest)
        room, decoding = self.tokens_per_step - len(batch), len(batch)
        for each in prompts:
            if left[each] > room and len(batch) > decoding:  # The first prompt always moves, or it could wait for ever.
                break
            if each.chunks or self._for_each([each], self._start):
                room -= len(each.chunks[0])
                batch.append(each)
        return batch

    def _tokens_left(self, each: _Running) -> int:
        return len(each.key) - (each.sequence.length if each.chunks else self._match(each).length)

    def _match(self, each: _Running) -> Match:
        """An opening is restored whole or not at all."""
        if self.prefixes is None:
            return _NO_MATCH
        least = each.request.opening.length if each.request.opening else 0
        match = self.prefixes.find(
            each.key, max(least, len(each.key) - SHORTEST_EXACT_CHUNK), each.request.is_repeatable
        )
        return match if match.length >= least else _NO_MATCH

    def _start(self, each: _Running) -> None:
        request, match = each.request, self._match(each)
        text = request.prompt + request.tokens
        each.offered, each.is_exact = match.length, match.is_exact
        if request.opening and not match.length:
            each.sequence = request.opening.run(request.check_wanted)
            self._offer(each)
        else:
            each.sequence = Sequence(self.new_states())
            if self.prefixes and match.length:
                self.prefixes.restore(match, each.sequence, len(text) - match.length)
        if not request.tokens:
            request.cached_tokens = match.length
        each.sequence.furthest_position = len(text) - 1
        each.sequence.expect(len(text) - each.sequence.length)
        # Recurrent state is kept where a chunk ends, so chunks end where the next prompt is likely to branch off.
        keeps_snapshots = self.prefixes and self.prefixes.is_recurrent
        cuts = (*request.message_ends, match.shared, len(text)) if keeps_snapshots else ()
        each.chunks = chunks_of(text, each.sequence.length, self.tokens_per_step, cuts)

    def _run(self, batch: list[_Running]) -> tuple[Tensor, list[int] | None]:
        """Returns the logits of the requests that are at their last chunk, and perhaps each one's best token."""
        kept, self._decoding = self._decoding, None
        if self.engine.angles_vary or not all(each.is_decoding for each in batch):
            feeds = [Feed(each.sequence, each.chunks[0], logits=int(len(each.chunks) == 1)) for each in batch]
            return self.engine.step(feeds, separate_angles=True), None
        decode = kept[1] if kept and kept[0] == batch else DecodeBatch(self.engine, [each.sequence for each in batch])
        best = decode([each.chunks[0][0] for each in batch])
        self._decoding = batch, decode
        return decode.step.logits, best

    def _count_chunk(self, each: _Running) -> None:
        chunk = each.chunks.popleft()
        each.is_exact &= len(chunk) >= SHORTEST_EXACT_CHUNK
        if not each.is_decoding:
            self._offer(each)
            if not each.chunks:
                each.sequence.trim()
                each.is_decoding = True

    def _offer(self, each: _Running) -> None:
        if self.prefixes and each.offered < each.sequence.length:
            self.prefixes.store(each.key, each.sequence, each.offered, each.is_exact)
            each.offered = each.sequence.length

    def _take_tokens(self, rows: dict[_Running, int], logits: Tensor, best: list[int] | None) -> list[Request]:
        """On a sharded model, rank 0 chooses the tokens, and a request ends once any rank finds it finished."""
        ranks, scores = self._ranks if rows else None, dict[_Running, Tensor]()

        def choose(each: _Running) -> int:
            sampler, row = each.request.sampler, rows[each]
            if best and not each.request.wants_logprobs and sampler.accepts(best[row : row + 1], each.history.length):
                return best[row]
            scores[each] = sampler.scores(each.history, logits[row : row + 1])
            return sampler.choose(scores[each])[0]

        chosen = self._for_each(rows, choose)
        tokens = list(chosen.values())
        for each, token in zip(chosen, tokens if ranks is None else ranks.first(tokens), strict=True):
            if each.request.wants_logprobs:
                each.request.logprobs.append(float(scores[each].log_softmax(-1)[0, token]))
            each.request.tokens.append(token)
            each.key.append(token)
            each.history.append([token])
        asked = self._for_each(chosen, lambda each: each.request.is_finished(each.history))
        ends = list(asked.values())
        for each, is_finished in zip(asked, ends if ranks is None else ranks.any(ends), strict=True):
            if is_finished:
                each.request.finished = True
                self.remove(each.request)
            elif each.history.length - 1 == self.restart_after:
                self._begin(each.request)
            else:
                each.chunks.append(each.request.tokens[-1:])
        self._for_each((each for each in asked if each.request.finished), self._offer)
        return [each.request for each in asked]
