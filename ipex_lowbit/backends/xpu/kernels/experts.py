"""The choice of experts and the sum of their outputs, which both stay on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....spec import Router
from ..operands import Outputs
from . import launcher
from .launcher import rows, vector
from .numbers import load, load_biased, sigmoid, store

_SPAN = 512


@triton.jit
def _route(
    chosen: tl.tensor, weights: tl.tensor, logits: tl.tensor, stride: tl.tensor, bias: tl.tensor,
    choice_bias: tl.tensor, expert_scales: tl.tensor,
    LOGIT_SCALE: tl.constexpr, WEIGHT_SCALE: tl.constexpr, SOFTMAX: tl.constexpr, RENORMALIZES: tl.constexpr,
    TOP: tl.constexpr, TOP_SPAN: tl.constexpr, EXPERTS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    token, e, slot = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN), tl.arange(0, TOP_SPAN)
    free = e < EXPERTS
    rank = load_biased(logits + token * stride, bias, e, free) * LOGIT_SCALE
    if SOFTMAX:
        scores = tl.where(free, rank, -float("inf"))
        scores = tl.exp(scores - tl.max(scores, 0))
        scores /= tl.sum(scores, 0)
    else:
        scores = sigmoid(rank)
    if choice_bias is not None:
        rank = scores + load(choice_bias + e, free)
    # As integers the ranks keep their order, and a NaN cannot leave a slot without an expert.
    bits = rank.to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    experts, picked = tl.zeros((TOP_SPAN,), tl.int32), tl.zeros((TOP_SPAN,), tl.float32)
    for place in range(TOP):
        best = tl.max(tl.where(free, keys, -0x7FFFFFFF - 1), 0)
        expert = tl.min(tl.where(free & (keys == best), e, EXPERTS - 1), 0)
        free &= e != expert
        experts = tl.where(slot == place, expert, experts)
        picked = tl.where(slot == place, tl.sum(tl.where(e == expert, scores, 0.0), 0), picked)
    if RENORMALIZES:
        picked /= tl.sum(picked, 0) + 1e-20
    if expert_scales is not None:
        picked *= tl.load(expert_scales + experts).to(tl.float32)
    tl.store(chosen + token * TOP + slot, experts, slot < TOP)
    tl.store(weights + token * TOP + slot, picked * WEIGHT_SCALE, slot < TOP)


@triton.jit
def _combine(
    out: tl.tensor, outputs: tl.tensor, stride: tl.tensor, biases: tl.tensor, chosen: tl.tensor, weights: tl.tensor,
    TOP: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    token, d = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    sums = tl.zeros((SPAN,), tl.float32)
    for place in range(TOP):
        visit = token * TOP + place
        x = load(outputs + visit * stride + d, d < WIDTH)
        if biases is not None:
            x += load(biases + tl.load(chosen + visit) * WIDTH + d, d < WIDTH)
        sums += x * tl.load(weights + visit)
    store(out + token * WIDTH + d, sums, d < WIDTH)


def route(router: Router, logits: Outputs) -> tuple[Tensor, Tensor]:
    """Returns each token's experts as int32 and their weights as float32, both [tokens, top_k]."""
    like, top = logits.values, router.top_k
    tokens, count = like.shape
    chosen, weights = (like.new_empty(tokens, top, dtype=dtype) for dtype in (torch.int32, torch.float32))
    launcher.launch(
        _route, (tokens,), chosen, weights, *rows(like),
        *(vector(each, count, like) for each in (logits.bias, router.choice_bias, router.expert_scales)),
        LOGIT_SCALE=float(router.logit_scale), WEIGHT_SCALE=float(router.weight_scale),
        SOFTMAX=router.scoring == "softmax", RENORMALIZES=bool(router.renormalizes),
        TOP=top, TOP_SPAN=triton.next_power_of_2(top), EXPERTS=count, SPAN=triton.next_power_of_2(count),
    )  # fmt: skip
    return chosen, weights


def combine(outputs: Outputs, chosen: Tensor, weights: Tensor) -> Tensor:
    """Sums each token's rows of `outputs` by their weights. The bias has a row for each expert."""
    (values, biases), width = outputs, outputs.values.shape[1]
    out = values.new_empty(len(chosen), width)
    launcher.launch(
        _combine, (len(out), triton.cdiv(width, _SPAN)), out, *rows(values),
        None if biases is None else biases.contiguous(), chosen, weights, TOP=chosen.shape[1], WIDTH=width, SPAN=_SPAN,
    )  # fmt: skip
    return out
