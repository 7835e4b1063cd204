"""The decode loops. On the same logits they give the results of transformers' own."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from ... import transformers_internals as internals
from ...engine import Sampler
from .callbacks import StopRule, sampler_of
from .logits import LogitsSource


class _Output:
    """Collects what the caller has asked for beside the tokens."""

    def __init__(self, source: LogitsSource, streamer: Any) -> None:
        self.source, self.streamer, config = source, streamer, source.config
        self.is_dict = bool(config.return_dict_in_generate)
        self.scores: tuple[Tensor, ...] | None = () if self.is_dict and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if self.is_dict and config.output_logits else None
        self.shows_scores = self.scores is not None or self.logits is not None

    def record(self, logits: Tensor, scores: Tensor) -> None:
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)

    def finish(self) -> Any:
        if self.streamer is not None:
            self.streamer.end()
        sequences = self.source.history.tensor()
        if not self.is_dict:
            return sequences
        kind = GenerateEncoderDecoderOutput if self.source.has_encoder else GenerateDecoderOnlyOutput
        return kind(sequences=sequences, scores=self.scores, logits=self.logits, cache=self.source.cache)


def sample_loop(source: LogitsSource, processors: Any, criteria: Any, streamer: Any) -> Any:
    """Greedy search and sampling."""
    config, history, output, stops = (
        source.config,
        source.history,
        _Output(source, streamer),
        StopRule(criteria, source.runs_foreign_code),
    )
    sampler = sampler_of(
        processors, bool(config.do_sample), source.vocabulary, history.device.type == "cpu", output.shows_scores
    )
    pad, _ = internals.special_tokens(config)
    pad_token = int(pad) if stops.pads_finished_rows and pad is not None else None
    # A finished row is fed padding, as in stock, only if anyone can see its logits or its cache.
    shows_finished_rows = output.is_dict or source.runs_foreign_code or internals.is_callers_cache(source.cache)
    retires, running = pad_token is not None and not shows_finished_rows, [True] * history.batch
    if (ranks := source.ranks) is not None:
        retires = not ranks.any([not retires])[0]
    logits, best, all_run = source.prompt([]), None, True
    while True:
        if best is not None and not output.shows_scores and sampler.accepts(best, history.length):
            tokens = best
        else:
            logits = logits.to(history.device, copy=output.shows_scores or source.runs_foreign_code)
            output.record(logits, scores := sampler.scores(history, logits))
            tokens = sampler.choose(scores)
        if not all_run and pad_token is not None:
            tokens = [token if each else pad_token for token, each in zip(tokens, running, strict=True)]
        if ranks is not None:
            tokens = ranks.first(tokens)
        history.append(tokens)
        stopped = stops(history, output.scores)
        if ranks is not None:
            stopped = ranks.any(stopped)
        if True in stopped:
            running, all_run = [each and not stop for each, stop in zip(running, stopped, strict=True)], False
        if streamer is not None:
            streamer.put(torch.tensor(tokens, device="cpu"))
        if source.runs_foreign_code:  # A criterion may have edited the token in place.
            history.latest = history.tensor()[:, -1].tolist()
        if True not in running:
            return output.finish()
        logits, best = source.next(running if retires and not all_run else None)


def lookup_loop(source: LogitsSource, processors: Any, criteria: Any, streamer: Any) -> Any:
    """Prompt lookup: tokens that followed the same words earlier in the text are drafts, and one step checks them."""
    config, history, output, stops = (
        source.config,
        source.history,
        _Output(source, streamer),
        StopRule(criteria, source.runs_foreign_code),
    )
    drafter = internals.prompt_lookup(source.model, config, history.tensor(), processors, source.arguments)
    source.cache.activate_past_recording(recurrent_states_to_keep=drafter.num_drafting_tokens)
    sampler, ranks = Sampler(draws=bool(config.do_sample)), source.ranks
    _, end_tensor = internals.special_tokens(config)
    ends = set() if end_tensor is None else set(end_tensor.tolist())
    while True:
        ids, _ = drafter.get_candidates(history.tensor())
        drafts = ids[0, history.length :].tolist()
        is_first = history.length == history.prompt_length
        logits = (source.prompt(drafts) if is_first else source.verify(drafts)).to(history.device)
        scores = logits.clone()
        for place in range(len(scores)) if processors else ():
            scores[place] = processors(ids[:, : history.length + place], scores[place : place + 1])[0]
        accepted: list[int] = []
        chosen = sampler.choose(scores)
        for token, draft in zip(chosen if ranks is None else ranks.first(chosen), [*drafts, None], strict=True):
            output.record(*(each[len(accepted) : len(accepted) + 1] for each in (logits, scores)))
            accepted.append(token)
            history.append([token])
            if token != draft or token in ends or history.length >= config.max_length:
                break
        if streamer is not None:
            streamer.put(torch.tensor([accepted], device="cpu"))
        source.crop(len(drafts) + 1 - len(accepted))
        stopped = stops(history, output.scores)
        if (stopped if ranks is None else ranks.any(stopped))[0]:
            return output.finish()
