"""Joins the event loop's requests to the scheduler on the model's thread."""

import contextlib
import time
import warnings
from bisect import bisect_right
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import psutil
import torch

from ...engine import Request, Scheduler, TokenHistory
from ...errors import FallbackWarning, Unsupported
from ...fusion.model import model_plan
from ...prompts import Prompter
from ..context import chosen_context, model_context
from ..errors import too_long
from ..metrics import Metrics
from ..options import Options
from ..worker import Worker
from .decoding import Vocabulary
from .forward_scheduler import ForwardScheduler
from .generation import Generation, Piece, TextTask
from .grammars import Grammars, Mask
from .mail import Mail
from .sampling import Sampling

_TOKENS_PER_STEP = 256  # The streams beside a long prompt get a token after each chunk of this size.
_FORWARDS_AT_ONCE = 4  # Without the engine a larger batch is no faster, and its memory has no budget.


@dataclass
class Usage:
    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0


def _free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    module = torch.get_device_module(device)
    return module.get_device_properties(device).total_memory - module.memory_allocated(device)


def _scheduler_for(model: Any, options: Options) -> Scheduler | ForwardScheduler:
    try:
        plan = model_plan(model)
    except Unsupported as why:
        message = f"Requests are not batched and no prefix is cached, since the engine cannot run the model: {why}."
        warnings.warn(message, FallbackWarning, stacklevel=2)
        return ForwardScheduler(model, min(options.max_running, _FORWARDS_AT_ONCE))
    return Scheduler(
        plan.engine,
        plan.new_states,
        options.max_running,
        _TOKENS_PER_STEP,
        plan.description.restart_after,
        options.prefix_bytes,
        options.state_bytes or _free_memory(plan.device) // 2,
    )


async def _pieces_of(generation: Generation, usage: Usage) -> AsyncIterator[Piece]:
    while True:
        if isinstance(pieces := await generation.queue.get(), Exception):
            raise pieces
        if not usage.completion_tokens:
            usage.cached_tokens = generation.cached_tokens
        for piece in pieces:
            usage.completion_tokens += 1
            yield piece
        if pieces[-1].finish_reason:
            return


class TextModel:
    """Its private methods run on the model's thread."""

    def __init__(self, model: Any, prompter: Prompter, options: Options, worker: Worker, metrics: Metrics) -> None:
        self.model, self.prompter, self.worker, self.metrics = model, prompter, worker, metrics
        self.tokenizer = tokenizer = prompter.tokenizer
        self.vocabulary_size = len(model.get_output_embeddings().weight)
        self.vocabulary = Vocabulary(tokenizer, max(self.vocabulary_size, len(model.get_input_embeddings().weight)))
        self.sampling = Sampling(model, tokenizer, self.vocabulary_size)
        self.grammars = Grammars(tokenizer, self.vocabulary_size, self.sampling.end_tokens)
        self.scheduler = scheduler = _scheduler_for(model, options)
        most, cause = model_context(model, tokenizer), "the model"
        if isinstance(scheduler, Scheduler) and scheduler.state_size(most) > (budget := scheduler.state_bytes or 0):
            most, cause = bisect_right(range(most), budget, key=scheduler.state_size) - 1, "--kv-memory"
        if most < 2:
            raise ValueError("--kv-memory is too small for any request")
        self.context = chosen_context(options.context, most, cause)
        self._mail, self._is_stepping = Mail(), False
        self._requests: dict[Generation, Request] = {}
        metrics.running.set_function(lambda: len(scheduler.running))
        metrics.waiting.set_function(lambda: len(scheduler.waiting))
        metrics.prefix_cache_bytes.set_function(lambda: scheduler.prefixes.nbytes if scheduler.prefixes else 0)

    @property
    def has_engine(self) -> bool:
        return isinstance(self.scheduler, Scheduler)

    def room_after(self, prompt: list[int], asked: int | None, param: str, limit_param: str) -> int:
        """The most new tokens that a request may get."""
        room = self.context - self.sampling.text_start(prompt)
        limit = f"The maximum context length is {self.context} tokens, and '{param}' has {len(prompt)}"
        if room < 1 or len(prompt) > self.context:
            raise too_long(f"{limit}.", param)
        if asked is not None and asked > room:
            raise too_long(f"{limit}. So '{limit_param}' may be at most {room}.", limit_param)
        return asked or room

    @contextlib.contextmanager
    def generating(self, task: TextTask, usage: Usage) -> Iterator[AsyncIterator[Piece]]:
        """The task leaves the batch with the block, however that ends."""
        generation = Generation(task, self.vocabulary, self.sampling.end_tokens)
        self.worker.post(partial(self._add, generation))
        try:
            yield _pieces_of(generation, usage)
        finally:
            generation.is_wanted = False
            self.worker.post(partial(self._remove, generation))

    def _request_for(self, generation: Generation) -> Request:
        task, prompt = generation.task, generation.task.prompt.ids
        first = [] if task.top_logprobs is None else [generation.note_logits]
        last = [] if task.grammar is None else [Mask(task.grammar, self.sampling.text_start(prompt))]
        ends = [place + 1 for place, token in enumerate(prompt) if token in self.sampling.end_tokens]
        return Request(
            prompt,
            self.sampling.sampler(task.body, prompt, task.choice, first, last),
            partial(self._take_token, generation),
            opening=task.prompt.opening,
            is_repeatable=task.body.seed is not None or self.sampling.is_greedy(task.body),
            message_ends=ends[:1] + ends[-1:],
            on_error=partial(self._mail.add, generation),
            check_wanted=generation.check_wanted,
        )

    def _add(self, generation: Generation) -> None:
        try:
            request = self._requests[generation] = self._request_for(generation)
            if isinstance(self.scheduler, Scheduler):
                self.scheduler.add(request)
            else:
                self.scheduler.add(request, generation.task.prompt.inputs)
        except Exception as error:
            self._mail.add(generation, error)
        self._mail.deliver()  # The next step may be a long one.
        if not self._is_stepping:
            self._is_stepping = True
            self.worker.post(self._step)

    def _remove(self, generation: Generation) -> None:
        if request := self._requests.pop(generation, None):
            self.scheduler.remove(request)

    def _take_token(self, generation: Generation, history: TokenHistory) -> bool:
        if not generation.count:
            generation.cached_tokens = self._requests[generation].cached_tokens
            self.metrics.first_token_seconds.observe(time.perf_counter() - generation.start)
            self.metrics.prompt_tokens.inc(len(generation.task.prompt.ids))
            self.metrics.cached_tokens.inc(generation.cached_tokens)
        self.metrics.generated_tokens.inc()
        if pieces := generation.add(history.latest[0]):
            self._mail.add(generation, pieces)
        return bool(pieces and pieces[-1].finish_reason)

    def _step(self) -> None:
        """Posts itself again while there is work, so that requests come and go between the steps."""
        try:
            self.scheduler.step()
        except Exception as error:
            # No text has taken a token. The likely cause is a lack of memory, so the others go on without the newest.
            for newest in list(self.scheduler.running or self.scheduler.waiting)[-1:]:
                assert newest.on_error is not None
                self.scheduler.remove(newest)
                newest.on_error(error)
        self._mail.deliver_if_due()
        self._is_stepping = bool(self.scheduler)
        if self._is_stepping:
            self.worker.post(self._step)
