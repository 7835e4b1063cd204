"""The kernels that choose experts and sum their outputs, against `choose`."""

from dataclasses import replace

import torch

from ....spec import Experts
from ....spec.projections import base_of
from ...torch.experts import choose
from ..device import kernels
from ..operands import Outputs
from .samples import Pairs, Samples


def compare_routing(op: Experts, samples: Samples) -> Pairs:
    """The logits are float32, in which no two are equal, so that only one choice is right."""
    router, count, tokens = op.router, len(op.down), 3
    router = replace(
        router, choice_bias=samples.like(router.choice_bias), expert_scales=samples.like(router.expert_scales, 1)
    )
    bias = samples.like(base_of(router.linear).bias)
    logits = Outputs(samples(tokens, count, dtype=torch.float32), bias)
    chosen, weights = kernels().route(router, logits)
    exact = logits.values.float() + (0 if bias is None else bias)
    expected_chosen, expected_weights = choose(router, exact)
    outputs = Outputs(samples(chosen.numel(), op.width), samples.like(op.down_bias))
    each = outputs.values.float() + (0 if outputs.bias is None else outputs.bias[chosen.flatten().long()])
    total = (each.view(*chosen.shape, -1) * weights[..., None]).sum(1)
    return [
        (exact.gather(1, chosen.long()), exact.gather(1, expected_chosen)),
        (weights, expected_weights),
        (kernels().combine(outputs, chosen, weights), total),
    ]
