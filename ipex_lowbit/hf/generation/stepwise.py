"""The parts of a `generate()` call, for a caller that chooses the tokens and takes turns among several texts."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import transformers_internals as internals
from ...engine import Opening, Sequence, TokenHistory
from .logits import LogitsSource

Inputs = dict[str, Tensor]  # What a processor makes of one prompt.
_ONE_PLAIN_ROW = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "cache_implementation": None}


def _hand_back(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **rest: Any
) -> tuple[Tensor, Any, dict[str, Any]]:
    return input_ids, generation_config, rest


def _prepared(model: Any, inputs: Inputs) -> tuple[Tensor, Any, dict[str, Any]]:
    """The ids, the config and the model arguments that transformers would give its loop. Any encoder has run."""
    given = {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in inputs.items()
    }
    limits = {"max_new_tokens": 1, "max_length": None, "min_length": 0}
    return type(model).generate(model, **given, **_ONE_PLAIN_ROW, **limits, custom_generate=_hand_back)


@contextmanager
def _checking_between_layers(model: Any, check: Callable[[], None]) -> Iterator[None]:
    """A prompt with images can take a minute. A hook on a layer itself leaves the layer fused."""
    with ExitStack() as hooks:
        for layers in (each for each in model.modules() if isinstance(each, nn.ModuleList)):
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_: check()))
        yield


def _run_opening(model: Any, inputs: Inputs, check: Callable[[], None]) -> Sequence:
    with _checking_between_layers(model, check):
        ids, config, arguments = _prepared(model, inputs)
    source = LogitsSource(model, ids, config, arguments, runs_foreign_code=False)  # It would refuse the hooks.
    with _checking_between_layers(model, check):
        return source.sequence_after_prompt()


def opening_of(model: Any, inputs: Inputs) -> Opening:
    """A prompt's tokens up to the first one after its last image."""
    ids = inputs["input_ids"][0]
    length = int((ids == model.config.image_token_id).nonzero().max()) + 2
    if length >= len(ids):
        raise ValueError("The prompt ends with an image. Put some text after it.")
    front = {name: value[:, :length] if name in internals.PER_TOKEN_INPUTS else value for name, value in inputs.items()}
    digest = hashlib.sha256()
    for name, value in front.items():
        digest.update(f"{name}{value.shape}".encode())
        digest.update(value.contiguous().view(torch.uint8).numpy().data)
    return Opening(length, ~int.from_bytes(digest.digest()), partial(_run_opening, model, front))


def forward_steps(model: Any, inputs: Inputs, check: Callable[[], None]) -> Iterator[tuple[TokenHistory, Tensor]]:
    """Yields the text so far and the [1, vocabulary] logits after it. The caller appends a token each time."""
    with _checking_between_layers(model, check):
        ids, config, arguments = _prepared(model, inputs)
        history, output = TokenHistory(ids), internals.stock_prefill(model, ids, config, arguments)
    while True:
        yield history, output.logits[:, -1].to(torch.float32, copy=True)
        arguments = internals.arguments_after(model, output, arguments)
        step = model.prepare_inputs_for_generation(history.tensor(), next_sequence_length=1, **arguments)
        output = model(**step, return_dict=True)
