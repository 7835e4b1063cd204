"""A mixture of experts in plain PyTorch."""

import torch
from torch import Tensor

from ...formats.matrix import Operand
from ...spec import ClampedSwiGLU, Experts, Router
from ...spec.probes import ACTIVATIONS
from .linear import project


def choose(router: Router, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's experts and their weights, as [tokens, top_k]."""
    logits = logits.float() * router.logit_scale
    scores = logits.softmax(-1) if router.scoring == "softmax" else logits.sigmoid()
    chosen = (logits if router.choice_bias is None else scores + router.choice_bias).topk(router.top_k).indices
    weights = scores.gather(-1, chosen)
    if router.renormalizes:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if router.expert_scales is not None:
        weights = weights * router.expert_scales[chosen]
    return chosen, weights * router.weight_scale


def _multiply(op: Experts, stack: Tensor, biases: Tensor | None, expert: int, x: Tensor) -> Tensor:
    rows = op.shape_of(stack)[0]
    if hasattr(stack, "matrix"):
        y = project((Operand(stack.matrix.expert(expert, rows)),), x)[:, :rows]
    else:
        y = x @ (stack[expert] if op.transposed else stack[expert].T).to(x.dtype)
    return y if biases is None else y + biases[expert].to(y.dtype)


def activated(activation: str | ClampedSwiGLU, gate: Tensor, up: Tensor | None) -> Tensor:
    if isinstance(activation, str):
        return ACTIVATIONS[activation](gate) if up is None else ACTIVATIONS[activation](gate) * up
    assert up is not None
    limit, sharpness = activation
    gate = gate.clamp_max(limit)
    return gate * torch.sigmoid(gate * sharpness) * (up.clamp(-limit, limit) + 1)


def _activate(op: Experts, name: str, inner: Tensor) -> Tensor:
    if op.gate is None:
        return activated(name, inner, None)
    gate, up = inner.chunk(2, -1) if op.gate == "packed" else (inner[:, ::2], inner[:, 1::2])
    return activated(op.activation if isinstance(op.activation, ClampedSwiGLU) else name, gate, up)


def run_experts(op: Experts, activation: str, x: Tensor, logits: Tensor) -> Tensor:
    """Takes [tokens, width], and reads each expert that any of the tokens chooses once."""
    chosen, weights = (each.flatten() for each in choose(op.router, logits))
    total, counts = torch.zeros_like(x, dtype=torch.float32), chosen.cpu().bincount().tolist()
    for expert, visits in enumerate(chosen.argsort(stable=True).split(counts)):
        if len(visits):
            tokens = visits // op.router.top_k
            inner = _activate(op, activation, _multiply(op, op.up, op.up_bias, expert, x[tokens]))
            total.index_add_(0, tokens, _multiply(op, op.down, op.down_bias, expert, inner) * weights[visits, None])
    return total.to(x.dtype)
