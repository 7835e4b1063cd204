"""A request's sampler, from its fields and the model's generation config."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import transformers_internals as internals
from ...engine import Sampler
from ...engine.sampler import Processor
from ...hf.generation.callbacks import sampler_of
from ..errors import ApiError
from .fields import GenerationBody

_COLDEST = 1e-4  # Below this temperature the best token is taken, since the scores could overflow.


class _Penalties:
    """OpenAI's biases and penalties. The penalties count the new tokens only."""

    def __init__(self, body: GenerationBody, prompt_length: int) -> None:
        self.body, self.prompt_length = body, prompt_length
        self.tokens = torch.tensor(list(map(int, body.logit_bias)), dtype=torch.long)
        self.biases = torch.tensor(list(body.logit_bias.values()))

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        seen, counts = ids[0, self.prompt_length :].cpu().unique(return_counts=True)
        penalties = counts * self.body.frequency_penalty + self.body.presence_penalty
        tokens, changes = torch.cat([self.tokens, seen]), torch.cat([self.biases, -penalties])
        return scores.index_add_(1, tokens.to(scores.device), changes[None].to(scores))


class Sampling:
    """What a request leaves out is as the model's generation config has it, but that it always samples."""

    def __init__(self, model: Any, tokenizer: Any, vocabulary: int) -> None:
        self.model, self.vocabulary = model, vocabulary
        self.config, _ = internals.settled_config(model, None, {"do_sample": True, "num_beams": 1})
        self.config.forced_eos_token_id = None  # It goes with a length that is not the request's.
        _, ends = internals.special_tokens(self.config)
        # A fine-tuned model's config often lacks the token with which its chat template ends a turn.
        self.end_tokens = {*([] if ends is None else ends.flatten().tolist()), tokenizer.eos_token_id} - {None}

    def check(self, body: GenerationBody) -> None:
        for key in body.logit_bias:
            if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < self.vocabulary):
                message = f"The keys of 'logit_bias' are token ids from 0 to {self.vocabulary - 1}, not {key!r}."
                raise ApiError(message, "logit_bias")

    def text_start(self, prompt: list[int]) -> int:
        """How many tokens a logits processor sees before the new ones. A decoder has only its start token."""
        return 1 if self.model.config.is_encoder_decoder else len(prompt)

    def is_greedy(self, body: GenerationBody) -> bool:
        return (self.config.temperature if body.temperature is None else body.temperature) < _COLDEST

    def sampler(
        self,
        body: GenerationBody,
        prompt: list[int],
        choice: int,
        first: Sequence[Processor],
        last: Sequence[Processor],
    ) -> Sampler:
        """`first` sees the model's own logits. `last` bans tokens, after the penalties and before the temperature."""
        config, device = copy.copy(self.config), self.model.device
        for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty"):
            if (value := getattr(body, name)) is not None:
                setattr(config, name, max(value, 0) if name == "top_k" else float(value))
        config.do_sample = not self.is_greedy(body)
        if last:  # A ban of the config's could leave a grammar no token.
            config.no_repeat_ngram_size = config.bad_words_ids = config.suppress_tokens = None
            config.min_length = config.min_new_tokens = None
        has_penalties = body.logit_bias or body.frequency_penalty or body.presence_penalty
        own = [*first, *([_Penalties(body, self.text_start(prompt))] if has_penalties else []), *last]
        stock = internals.logits_processors(
            self.model, config, torch.tensor([prompt], device=device), self.text_start(prompt)
        )
        sampler = sampler_of([*own, *stock], config.do_sample, self.vocabulary, device.type == "cpu", False)
        sampler.generator = torch.Generator(device)
        if body.seed is None:
            sampler.generator.seed()
        else:
            sampler.generator.manual_seed((body.seed + choice) % 2**64)
        return sampler
