"""transformers' `generate_batch`, served by the scheduler."""

import contextlib
import copy
import time
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ... import transformers_internals as internals
from ...backends.ranks import RankGroup
from ...engine import Request, Sampler, Scheduler
from ...errors import FallbackWarning, Unsupported
from ...fusion.model import CurrentPlan, engine_slot
from ...fusion.sharded_layer import too_late
from ...nn.shards import ranks_of
from .callbacks import StopRule, sampler_of
from .in_step import on_all_ranks

_TOPIC = "the arguments of generate_batch()"


def generate_batch(
    model: Any,
    inputs: Any,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    record_timestamps: bool = False,
    progress_bar: bool = False,
    persistent_manager: bool = False,
    warmup: bool = True,
    **kwargs: Any,
) -> dict[str, Any]:
    """Continues each of the lists of token ids in `inputs`. `kwargs` change the generation config, as in `generate`."""
    slot, ranks = engine_slot(model), ranks_of(model)
    prepare = partial(_BatchRun, model, generation_config, continuous_batching_config, kwargs, ranks)
    try:
        with torch.no_grad(), contextlib.nullcontext() if ranks is None else ranks.together():
            run = prepare() if ranks is None else on_all_ranks(ranks, _TOPIC, None, prepare, _BatchRun.limits)
            slot.loop, slot.reason = "engine", None
            return run(inputs, record_timestamps, progress_bar)
    except Unsupported as why:
        slot.loop, slot.reason = "transformers", str(why)
    message = f"generate_batch runs on transformers' own scheduler, which is slower, because {slot.reason}."
    warnings.warn(message, FallbackWarning, stacklevel=3)
    settings = (continuous_batching_config, record_timestamps, progress_bar, persistent_manager, warmup)
    return type(model).generate_batch(model, inputs, generation_config, *settings, **kwargs)


def _token_ids(prompt: Any) -> list[int]:
    if isinstance(prompt, str | bytes) or not hasattr(prompt, "__iter__"):
        raise ValueError(f"generate_batch takes a list of lists of token ids, and one input is {prompt!r:.40}.")
    return [each.item() if hasattr(each, "item") else each for each in prompt]


class _BatchRun:
    def __init__(
        self, model: Any, generation_config: Any, batching: Any, options: dict[str, Any], ranks: RankGroup | None
    ) -> None:
        self.ranks = ranks
        self.model, self.current, self.tokenizer = model, CurrentPlan(model, False), options.get("tokenizer")
        plan = self.plan = self.current.plan
        if model.config.is_encoder_decoder:
            raise ValueError(f"generate_batch only continues texts, and {type(model).__name__} has an encoder.")
        asked = options.get("max_length") or getattr(generation_config, "max_length", None)
        self.config, unknown = internals.settled_config(model, generation_config, options)
        # transformers' own method ignores every option that it does not know, and `generate` hands on these.
        if ignored := unknown - {"tokenizer", "input_ids", "attention_mask"}:
            warnings.warn(f"generate_batch does not know {', '.join(sorted(ignored))}, and ignores it.", stacklevel=4)
        # With no limit asked for, a text may fill the model's context.
        self.max_length = asked or plan.description.decoder.config.max_position_embeddings
        if self.config.num_beams > 1:
            raise ValueError("generate_batch has no beam search. Use generate(num_beams=...).")
        limits = {"max_running": "max_requests_per_batch", "tokens_per_step": "max_batch_tokens"}
        given = {
            ours: value for ours, theirs in limits.items() if (value := getattr(batching, theirs, None)) is not None
        }
        self.scheduler = Scheduler(plan.engine, plan.new_states, **given, restart_after=plan.description.restart_after)
        self.wants_logprobs, self.seed = getattr(batching, "return_logprobs", False), getattr(batching, "seed", None)

    def limits(self) -> tuple[int, int]:
        return self.scheduler.max_running, self.scheduler.tokens_per_step

    def _check_plan(self) -> None:
        if self.current() is not self.plan:
            raise Unsupported("the model was changed during the call")

    def _step(self) -> list[Request]:
        if self.ranks is None:
            self._check_plan()
            return self.scheduler.step()
        on_all_ranks(self.ranks, _TOPIC, None, self._check_plan, bool)
        try:
            return self.scheduler.step()
        except Unsupported as why:
            raise too_late(why) from why

    def _request(self, prompt: list[int], number: int) -> Request:
        config, device = copy.copy(self.config), self.plan.device
        new = config.max_new_tokens
        config.max_length = self.max_length if new is None else len(prompt) + new
        if config.max_length <= len(prompt):
            raise ValueError(f"A prompt has {len(prompt)} tokens, and max_length is {config.max_length}.")
        stops = StopRule(internals.stopping_criteria(self.model, config, self.tokenizer))
        request = Request(prompt, Sampler(), lambda history: stops(history)[0], self.wants_logprobs)
        self.scheduler.add(request)  # This checks the ids.
        processors = internals.logits_processors(self.model, config, torch.tensor([prompt], device=device), len(prompt))
        vocabulary = self.plan.description.head.out_features
        request.sampler = sampler_of(
            processors, bool(config.do_sample), vocabulary, device.type == "cpu", self.wants_logprobs
        )
        if self.seed is not None:
            request.sampler.generator = torch.Generator(device).manual_seed((self.seed + number) % 2**64)
        return request

    def _named_prompts(self, inputs: Any) -> Iterator[tuple[str, list[int]]]:
        for number, prompt in enumerate(map(_token_ids, inputs)):
            for child in range(self.config.num_return_sequences - 1):
                yield f"req_{number}__child#{child}", list(prompt)
            yield f"req_{number}", prompt

    def __call__(self, inputs: Any, record_timestamps: bool, progress_bar: bool) -> dict[str, Any]:
        outputs: dict[Request, Any] = {}
        for name, prompt in self._named_prompts(inputs):
            request = self._request(prompt, len(outputs))
            outputs[request] = internals.GenerationOutput(name, prompt, request.tokens, request.logprobs)
            outputs[request].timestamps = [] if record_timestamps else None
        if self.ranks is not None:
            self.ranks.poll(_TOPIC, [each.prompt for each in outputs])
        with internals.tqdm(total=len(outputs), disable=not progress_bar, unit="request") as progress:
            while self.scheduler:
                before = time.perf_counter()
                for request in self._step():
                    output, now = outputs[request], time.perf_counter()
                    output.lifespan = (output.lifespan[0] if len(request.tokens) > 1 else before, now)
                    if record_timestamps:
                        output.timestamps.append(now)
                    if request.finished:
                        output.status = internals.RequestStatus.FINISHED
                        progress.update()
        return {output.request_id: output for output in outputs.values()}
