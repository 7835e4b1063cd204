"""transformers' logits processors and stopping criteria, in the engine's terms. Any that is not known is called."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from ...engine import Sampler, TokenHistory
from ...introspection import is_patched

# These treat all tokens alike, so they give the same result on the best k alone.
_ORDER_FREE = tuple(f"{name}LogitsWarper" for name in ("TopP", "MinP", "Typical", "Epsilon", "Eta"))
_CALLS_BACK = ("PrefixConstrainedLogitsProcessor",)


def _is_stock(callback: Any, *names: str) -> bool:
    """Whether a callback is transformers' own, unchanged, and of one of those classes if any are named."""
    kind = type(callback)
    if not kind.__module__.startswith("transformers.generation.") or (names and kind.__name__ not in names):
        return False
    return not is_patched(kind.__call__, kind.__module__)


def runs_foreign_code(processors: Iterable[Any], criteria: Iterable[Any], streamer: Any) -> bool:
    """Whether code of the caller's runs between tokens, where it could change the model or the cache."""
    packages = {kind.__module__.partition(".")[0] for kind in type(streamer).__mro__}
    if not packages <= {"builtins", "abc", "transformers", "ipex_lowbit"} or "put" in getattr(streamer, "__dict__", ()):
        return True
    return any(not _is_stock(each) or _is_stock(each, *_CALLS_BACK) for each in (*processors, *criteria))


def _ban(processor: Any) -> tuple[range, Tensor] | None:
    """If the processor only bans some tokens, the lengths of the text at which it does, and those tokens."""
    if _is_stock(processor, "MinLengthLogitsProcessor"):
        return range(processor.min_length), processor.eos_token_id
    if _is_stock(processor, "MinNewTokensLengthLogitsProcessor"):
        return range(processor.prompt_length_to_skip + processor.min_new_tokens), processor.eos_token_id
    if _is_stock(processor, "SuppressTokensLogitsProcessor"):
        return range(sys.maxsize), processor.suppress_tokens
    if _is_stock(processor, "SuppressTokensAtBeginLogitsProcessor"):
        return range(processor.begin_index, processor.begin_index + 1), processor.begin_suppress_tokens
    return None


def quick_form(processor: Any) -> Any:
    """Processors that suppress tokens search the whole vocabulary for them at each step. Their stand-in does not."""
    ban = _ban(processor)
    if ban is None or not type(processor).__name__.startswith("Suppress"):
        return processor
    lengths, tokens = ban

    def suppress(ids: Tensor, scores: Tensor) -> Tensor:
        if ids.shape[-1] not in lengths:
            return scores
        return scores.index_fill(
            -1, tokens[(tokens >= 0) & (tokens < scores.shape[-1])].to(scores.device, torch.long), -torch.inf
        )

    return suppress


def _takes_more(processor: Any) -> bool:
    return len(inspect.signature(processor.__call__).parameters) > 2


def sampler_of(processors: Iterable[Any], draws: bool, vocabulary: int, on_host: bool, shows_scores: bool) -> Sampler:
    """With `shows_scores`, the logits stay as they are and `Sampler.scores` gives what the stock list would."""
    sampler, rest = Sampler(draws=draws), list(processors)
    while rest and not shows_scores and (ban := _ban(rest[0])) is not None:
        tokens = [int(each) for each in ban[1].flatten().tolist() if 0 <= each < vocabulary]
        sampler.bans = [*sampler.bans, (ban[0], tokens)]
        del rest[0]
    for place, each in enumerate(rest) if draws and on_host and not shows_scores else ():
        if _is_stock(each, "TopKLogitsWarper") and all(
            _is_stock(other, *_ORDER_FREE, "TopKLogitsWarper") and other.filter_value == -torch.inf
            for other in rest[place:]
        ):
            sampler.top_k, later, rest = each.top_k, rest[place + 1 :], rest[:place]
            if later and _is_stock(later[0], "TopPLogitsWarper") and later[0].min_tokens_to_keep == 1:
                sampler.top_p = later.pop(0).top_p
            if rest and _is_stock(rest[-1], "TemperatureLogitsWarper"):
                sampler.temperature = rest.pop().temperature
            sampler.final_processors = later
            break
    # The stock list refuses a processor that needs more arguments. Finding that out again for each token is slow.
    sampler.processors = [LogitsProcessorList([each]) if _takes_more(each) else quick_form(each) for each in rest]
    return sampler


class StopRule:
    """Says for each row whether the criteria stop it after its latest token."""

    def __init__(self, criteria: Iterable[Any], may_change: bool = False) -> None:
        """Unless the criteria `may_change` meanwhile, the end tokens and the length limit are read from them once."""
        self.ends, self.others, self.length_limit = set[int](), StoppingCriteriaList(), None
        self.pads_finished_rows = any(hasattr(each, "eos_token_id") for each in criteria)
        for each in criteria:
            if may_change:
                self.others.append(each)
            elif _is_stock(each, "EosTokenCriteria"):
                self.ends.update(each.eos_token_id.flatten().tolist())
            elif _is_stock(each, "MaxLengthCriteria") and self.length_limit is None:
                self.length_limit = each
            else:
                self.others.append(each)

    def __call__(self, history: TokenHistory, scores: Any = None) -> list[bool]:
        stops = list(map(self.ends.__contains__, history.latest))
        if (limit := self.length_limit) is not None:
            if history.length >= limit.max_length:
                stops = [True] * history.batch
            elif history.length - 1 == max(limit.max_position_embeddings or -1, history.prompt_length):
                limit(history.tensor(), scores)  # It warns of a text that is longer than the model knows.
        if self.others:
            others = self.others(history.tensor(), scores).tolist()
            stops = [stop or bool(other) for stop, other in zip(stops, others, strict=True)]
        return stops
