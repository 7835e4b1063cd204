"""transformers' `generate` prepares a call, and hands it to `decode`, which chooses the loop."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ... import transformers_internals as internals
from ...errors import Unsupported
from ...fusion.model import engine_slot
from .callbacks import quick_form, runs_foreign_code
from .in_step import (
    RANKS,
    ShardedLogitsSource,
    facts_of_call,
    on_all_ranks,
    one_random_state,
    prompt_work,
    shared_callbacks,
)
from .logits import LogitsSource
from .loops import lookup_loop, sample_loop

_OWN_ARGUMENTS = {"attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep"}
_ENCODER_DECODER_ARGUMENTS = {"encoder_outputs", "decoder_attention_mask", "decoder_position_ids"}
_LOOP_ARGUMENTS = ("synced_gpus", "streamer", "inputs_tensor", "assistant_model", "assistant_tokenizer", "tokenizer")
_PLACE_OF_CUSTOM_GENERATE = 10  # Among the arguments of transformers' `generate`.


def generate(model: Any, *args: Any, lookahead: int | None = None, **kwargs: Any) -> Any:
    """transformers' `generate`. `lookahead=N` is ipex-llm's name for `prompt_lookup_num_tokens=N`."""
    if lookahead is not None and (type(lookahead) is not int or lookahead < 0):
        raise ValueError(f"lookahead is a number of draft tokens, not {lookahead!r}.")
    if lookahead and kwargs.setdefault("prompt_lookup_num_tokens", lookahead) != lookahead:
        raise ValueError("lookahead and prompt_lookup_num_tokens are one option, and were given different values.")
    slot = engine_slot(model)
    if method := internals.replaced_loop_method(model):
        slot.loop, slot.reason = "transformers", f"the model has a {method} of its own"
    elif kwargs.get("custom_generate") is not None or len(args) > _PLACE_OF_CUSTOM_GENERATE:
        slot.loop, slot.reason = "transformers", "custom_generate is given"
    elif kwargs.get("cache_implementation") != "paged":  # That one goes to `generate_batch`.
        slot.loop, slot.reason = "transformers", "the decoding method is one from the Hub"
        kwargs["custom_generate"] = decode
    if (ranks := vars(model).get(RANKS)) is None or kwargs.get("cache_implementation") == "paged":
        return type(model).generate(model, *args, **kwargs)
    with one_random_state(ranks, model.device):
        return type(model).generate(model, *args, **kwargs)


def _check_call(config: Any, mode: Any, ids: Tensor, options: dict[str, Any], arguments: dict[str, Any]) -> None:
    """Raises `Unsupported` for what only the stock loops do."""
    if mode == "assisted_generation":
        if config.prompt_lookup_num_tokens is None or config.assistant_early_exit or "assistant_model" in options:
            raise Unsupported("a model drafts the tokens")
        if len(ids) > 1:
            raise Unsupported("prompt lookup is given a batch")
    elif mode not in ("greedy_search", "sample"):
        raise Unsupported(f"the decoding method is {mode.value}")
    if options.get("synced_gpus"):
        raise Unsupported("synced_gpus is on")
    if not arguments.get("use_cache") or arguments.get("cache") is None:
        raise Unsupported("there is no cache")
    if ids.ndim != 2 or not len(ids) or ids.dtype not in (torch.int64, torch.int32):
        raise Unsupported("the prompt is not a batch of token ids")
    for name in arguments.keys() - _OWN_ARGUMENTS - _ENCODER_DECODER_ARGUMENTS - internals.PROMPT_ARGUMENTS:
        if arguments[name] is not None and arguments[name] is not False:
            raise Unsupported(f"it is given {name}")


def decode(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    inputs_tensor: Tensor | None = None,
    **arguments: Any,
) -> Any:
    """Has the signature of transformers' own loops."""
    options = {name: arguments.pop(name) for name in _LOOP_ARGUMENTS if name in arguments}
    mode, slot = generation_config.get_generation_mode(options.get("assistant_model")), engine_slot(model)
    streamer, drafts, ranks = options.get("streamer"), mode == "assisted_generation", vars(model).get(RANKS)

    def engine_source() -> LogitsSource:
        _check_call(generation_config, mode, input_ids, options, arguments)
        is_foreign = runs_foreign_code(logits_processor, stopping_criteria, streamer)
        kind = LogitsSource if ranks is None else ShardedLogitsSource
        source = kind(model, input_ids, generation_config, arguments, is_foreign, ranks)
        if source.current.plan.engine.stack.ranks is not ranks:
            raise Unsupported("it was given sharded layers after it was optimized")
        if drafts and not source.engine_takes_prompt:
            raise Unsupported("prompt lookup is given more than token ids")
        if drafts and source.current.plan.engine.stack.recurrents:
            raise Unsupported("prompt lookup must take tokens back out of recurrent states")
        return source

    try:
        if ranks is None:
            source = engine_source()
        else:
            facts = facts_of_call(input_ids, mode, generation_config, arguments)
            source = on_all_ranks(ranks, "the arguments of generate()", facts, engine_source, prompt_work)
    except Unsupported as why:
        slot.loop, slot.reason = "transformers", str(why)
    else:
        slot.loop, slot.reason = "engine", None
        try:
            return (lookup_loop if drafts else sample_loop)(source, logits_processor, stopping_criteria, streamer)
        finally:
            source.close()
    loop = internals.stock_loop(model, mode)
    if "inputs_tensor" in inspect.signature(loop).parameters:
        options["inputs_tensor"] = inputs_tensor
    if mode in ("beam_search", "beam_sample"):
        logits_processor = type(logits_processor)(map(quick_form, logits_processor))
    if ranks is not None:
        logits_processor, stopping_criteria = shared_callbacks(ranks, logits_processor, stopping_criteria)
    prepared = {"logits_processor": logits_processor, "stopping_criteria": stopping_criteria}
    return loop(model, input_ids, **prepared, generation_config=generation_config, **options, **arguments)
