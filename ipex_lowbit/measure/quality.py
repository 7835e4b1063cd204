"""Measures how far a model's predictions are from a reference model's."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Quality(NamedTuple):
    kl: float  # This is the mean divergence of the next-token distribution from the reference's, in nats.
    perplexity: float
    reference_perplexity: float


@torch.no_grad()
def log_probabilities(model: Any, ids: Tensor, step: int | None = None) -> Tensor:
    """Returns [tokens, vocabulary] log probabilities for one window, fed through the cache `step` tokens at a time."""
    cache, logits = None, []
    for part in ids.to(model.device).split(step or ids.shape[1], 1):
        output = model(part, cache=cache, use_cache=True)
        cache = output.cache
        logits.append(output.logits[0].float().cpu())
    return torch.cat(logits).log_softmax(-1)


def compare(model: Any, expected: Iterable[Tensor], windows: Sequence[Tensor], step: int | None = None) -> Quality:
    """Scores the model against `expected`, which holds the reference model's `log_probabilities` for each window."""
    totals = torch.zeros(3, dtype=torch.float64)
    for ids, reference in zip(windows, expected, strict=True):
        ours, theirs = log_probabilities(model, ids, step)[:-1], reference[:-1]
        losses = [F.nll_loss(each, ids[0, 1:], reduction="sum") for each in (ours, theirs)]
        totals += torch.stack([F.kl_div(ours, theirs, reduction="sum", log_target=True), *losses])
    kl, loss, reference_loss = (totals / sum(ids.shape[1] - 1 for ids in windows)).tolist()
    return Quality(kl, math.exp(loss), math.exp(reference_loss))
