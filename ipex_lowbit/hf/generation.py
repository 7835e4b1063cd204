"""`generate()` stays transformers' own. On a small model its per-token work rivals the model's, so that is trimmed."""

from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from ..fusion.stretch import repeating_calls
from ..transformers_internals import PROCESSOR_FACTORY, has_stock_loop

_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "custom_generate")
# These treat all tokens alike, so they give the same result on the top k alone.
_ORDER_FREE = tuple(
    getattr(transformers, f"{name}LogitsWarper") for name in ("TopP", "MinP", "Typical", "Epsilon", "Eta")
)
_TOKENS_PER_CANDIDATE = 64  # With a smaller vocabulary than this times k, stock sampling costs little.
_plain_loop: ContextVar[bool] = ContextVar("plain_loop", default=False)


def _has_callbacks(arguments: dict[str, Any]) -> bool:
    """Whether code of the caller's runs between tokens, where it could change the model."""
    streamer = arguments.get("streamer")
    packages = {kind.__module__.partition(".")[0] for kind in type(streamer).__mro__}
    is_foreign = not packages <= {"builtins", "abc", "transformers", "ipex_lowbit"} or "put" in getattr(
        streamer, "__dict__", ()
    )
    return is_foreign or any(arguments.get(name) for name in _CALLBACKS)


def generate(model: Any, *args: Any, lookahead: int | None = None, **kwargs: Any) -> Any:
    """transformers' `generate`. `lookahead=N` is ipex-llm's name for `prompt_lookup_num_tokens=N`."""
    if lookahead is not None and (type(lookahead) is not int or lookahead < 0):
        raise ValueError(f"lookahead is a number of draft tokens, not {lookahead!r}.")
    if lookahead and kwargs.setdefault("prompt_lookup_num_tokens", lookahead) != lookahead:
        raise ValueError("lookahead and prompt_lookup_num_tokens are one option, and were given different values.")
    by_position = len(args) > 2
    other_loop = (
        kwargs.get("assistant_model") is not None
        or kwargs.get("custom_generate")
        or kwargs.get("cache_implementation") == "paged"
    )
    token = _plain_loop.set(not by_position and not other_loop and has_stock_loop(model))
    try:
        with repeating_calls(model, has_callbacks=by_position or _has_callbacks(kwargs)):
            return type(model).generate(model, *args, **kwargs)
    finally:
        _plain_loop.reset(token)


class _MinLength(LogitsProcessor):
    """Bars the end tokens by index. The stock processors search the whole vocabulary for them at every step."""

    def __init__(self, length: int, end_tokens: Tensor, in_place: bool) -> None:
        self.length, self.end_tokens, self.in_place = length, end_tokens.view(-1), in_place

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[-1] >= self.length:
            return scores
        return (scores if self.in_place else scores.clone()).index_fill_(-1, self.end_tokens, -torch.inf)


class _TopKSampler(LogitsProcessor):
    """Draws among the top k, with no sort of the vocabulary, and leaves the drawn token as the greedy choice."""

    def __init__(self, k: int, warpers: list[LogitsProcessor]) -> None:
        self.k, self.warpers = k, warpers

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        top, tokens = scores.topk(self.k + 1)
        last = top[:, -2:-1]
        if ((top[:, -1:] == last) & (last > -torch.inf)).any():  # Stock keeps every token that ties with the kth.
            top, tokens = scores.topk(int(((scores >= last) & (scores > -torch.inf)).sum(-1).max()))
        top = top.masked_fill(top < last, -torch.inf)
        for warper in self.warpers:
            top = warper(input_ids, top)
        drawn = torch.multinomial(top.softmax(-1), 1)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens.gather(1, drawn), top.gather(1, drawn))


class _UpToBest(LogitsProcessor):
    """torch's argmax is ten times slower than numpy's, so the scores that it gets end with the best one."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if type(scores) is not Tensor or not scores.is_cpu or scores.dtype != torch.float32:
            return scores
        return scores[:, : scores.numpy(force=True).argmax(-1).max() + 1]


class _Processors(LogitsProcessorList):
    """The stock list inspects each processor's signature at every step."""

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        if kwargs:
            return super().__call__(input_ids, scores, **kwargs)
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


def _lean(processor: Any, vocabulary: int, in_place: bool) -> Any:
    if type(processor) is transformers.MinLengthLogitsProcessor:
        length = processor.min_length
    elif type(processor) is transformers.MinNewTokensLengthLogitsProcessor:
        length = processor.prompt_length_to_skip + processor.min_new_tokens
    else:
        return processor
    ends = processor.eos_token_id
    return _MinLength(length, ends, in_place) if bool(((ends >= 0) & (ends < vocabulary)).all()) else processor


def logits_processors(model: Any, generation_config: Any, *args: Any, **kwargs: Any) -> LogitsProcessorList:
    stock = getattr(type(model), PROCESSOR_FACTORY)(model, generation_config, *args, **kwargs)
    vocabulary = getattr(model.get_output_embeddings(), "out_features", 0)
    mode = generation_config.get_generation_mode()
    # Assisted decoding and Whisper look for the stock processors by class, and only a CPU is slow to sample.
    if (
        not _plain_loop.get()
        or mode not in ("sample", "greedy_search")
        or model.config.is_encoder_decoder
        or model.device.type != "cpu"
    ):
        return stock
    processors = _Processors(_lean(processor, vocabulary, not generation_config.output_logits) for processor in stock)
    if mode == "sample" and not generation_config.output_scores:
        for index, processor in enumerate(processors):
            rest = processors[index + 1 :]
            top_k = type(processor) is transformers.TopKLogitsWarper and processor.filter_value == -torch.inf
            if (
                top_k
                and processor.top_k * _TOKENS_PER_CANDIDATE <= vocabulary
                and all(type(each) in _ORDER_FREE for each in rest)
            ):
                processors[index:] = [_TopKSampler(processor.top_k, rest)]
                generation_config.do_sample = False
                break
    if not generation_config.do_sample and not generation_config.output_scores:
        processors.append(_UpToBest())
    return processors
