"""Lets a causal language model write its own calibration data."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, LogitsProcessorList

from ...transformers_internals import tqdm
from ..selection import ask
from .passes import FORMS

_TOKENS, _LENGTH = 4096, 128
_SAMPLED_AT_ONCE, _OBSERVED_AT_ONCE = 2048, 1024  # These numbers of tokens bound the cache and the activations.
_POSITION_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def require_own_text(model: Any, low_bit: str) -> None:
    can_generate = getattr(model, "can_generate", bool)() and not getattr(model.config, "is_encoder_decoder", False)
    if not can_generate or model.main_input_name != "input_ids" or ask(model, "get_input_embeddings") is None:
        raise ValueError(
            f"{low_bit} needs to see what the model's inputs are like, and {type(model).__name__} is no causal "
            f"language model that could write its own. Pass calibration=, {FORMS}."
        )


def sample_text(model: Any) -> list[dict[str, Any]]:
    """Samples passages, each from a random token on, as model inputs. It replaces the model's generation config.

    The random numbers come from a generator of its own, with a fixed seed.
    """
    config, generator = model.config.get_text_config(), torch.Generator("cpu").manual_seed(0)
    embedding: nn.Embedding = model.get_input_embeddings()
    limits = (getattr(config, name, None) for name in _POSITION_LIMITS)
    length = min([_LENGTH, *(each for each in limits if isinstance(each, int) and each > 2)])
    first = getattr(config, "bos_token_id", None)
    # A vocabulary often ends in reserved tokens, which were never trained.
    starts = torch.randint(
        -(-embedding.num_embeddings * 9 // 10), (_TOKENS // length, 1), generator=generator, device="cpu"
    )
    if isinstance(first, int) and 0 <= first < embedding.num_embeddings:
        starts = torch.cat([torch.full_like(starts, first), starts], 1)
    model.generation_config = GenerationConfig(max_new_tokens=length - starts.shape[1], use_cache=True)

    with tqdm(total=len(starts) * (length - starts.shape[1]), desc="Sampling calibration text", unit="token") as bar:

        def draw(ids: Tensor, scores: Tensor) -> Tensor:
            """The largest score after this noise is a draw from the softmax."""
            bar.update(len(ids))
            noise = torch.rand(scores.shape, generator=generator, dtype=torch.float32, device="cpu")
            return scores - noise.log_().neg_().log_().to(scores.device)

        passages = [
            model.generate(
                input_ids=ids, attention_mask=torch.ones_like(ids), logits_processor=LogitsProcessorList([draw])
            )
            for ids in starts.to(model.device).split(_SAMPLED_AT_ONCE // length)
        ]
    accepted = inspect.signature(model.forward).parameters
    options = {name: value for name, value in (("logits_to_keep", 1), ("use_cache", False)) if name in accepted}
    return [{"input_ids": ids, **options} for each in passages for ids in each.split(_OBSERVED_AT_ONCE // length)]
