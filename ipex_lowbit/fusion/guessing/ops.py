"""Finds a layer's ops: for each run of linears, the op that turns its traced input into its traced output."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import transformers_internals as internals
from ...backends.torch.experts import choose
from ...errors import Unsupported
from ...models.experts import experts_of
from ...spec import MLP, Attention, Dense, Experts, Layer, Router, Stack, Sublayer
from ...spec.checks import check_layer
from ...spec.probes import ACTIVATIONS
from ...spec.projections import features
from ..stand_in import ProofRunner
from .audit import Findings
from .leaves import Leaves, numbers_in
from .probe import Probe
from .trace import Event, is_close

_ELEMENTWISE = 2e-6  # GELU and its tanh form differ by little more than a sum's usual error.
_ROPES = (
    {"rope": "halves"},
    {"rope": None},
    {"rope": "neighbours"},
    {"rope": "neighbours", "angles": "pair twice"},
    {"rope": "neighbours", "angles": "pair"},
    {"rope": "halves", "angles": "pair"},
    {"rope": "halves", "angles": "pair twice"},
)


class Found(NamedTuple):
    op: Any
    input: Tensor
    output: Tensor


def _mlp(inputs: list[Event], out: Event) -> MLP | None:
    linears, results = [each.module for each in inputs], [each.output for each in inputs]
    for activation in ACTIVATIONS.values():
        if len(inputs) == 1 and is_close(activation(results[0]), out.input, _ELEMENTWISE):
            return MLP(linears[0], out.module, activation)
        halves = results[0].chunk(2, -1) if len(inputs) == 1 else results
        if len(halves) != 2 or halves[0].shape != halves[1].shape:
            continue
        for gate in range(len(inputs)):
            if is_close(activation(halves[gate]) * halves[1 - gate], out.input, _ELEMENTWISE):
                if len(inputs) == 1:
                    return MLP(linears[0], out.module, activation, packed_gate=True)
                return MLP(linears[1 - gate], out.module, activation, gate=linears[gate])
    return None


def _attentions(leaves: Leaves, inputs: list[Event], norms: list[Event], out: Event, heads: int) -> Iterator[Attention]:
    """Every attention that these parts could make, the likeliest first."""
    head_dim = features(out.module)[1] // heads
    is_cross = not all(each.input.shape == inputs[0].input.shape for each in inputs)
    scope = "width" if norms and norms[0].input.shape[-1] != head_dim else "head"
    named = dict(zip(("q_norm", "k_norm", "v_norm"), (leaves.norms[each.module] for each in norms), strict=False))
    usual: dict[str, Any] = {"source": "cross" if is_cross else "self", "qk_norm_scope": scope, **named}
    scales = dict.fromkeys((head_dim**-0.5, *numbers_in(leaves.parents[inputs[0].module]), 1))
    for scale, order, gated in product(scales, permutations(each.module for each in inputs), (False, True)):
        plain = Attention(order, out.module, head_dim, scale, False, gated=gated, **usual)
        try:
            check_layer(Layer([Sublayer(None, plain)]))
        except Unsupported:
            continue
        yield from (replace(plain, **rope) for rope in (_ROPES[1:2] if is_cross else _ROPES))


def _computes(op: Attention, probe: Probe, x: Tensor, expected: Tensor) -> bool:
    try:
        return is_close(ProofRunner(Stack([Layer([Sublayer(None, op)])]))(probe.step(x)) - x, expected)
    except (RuntimeError, ValueError):  # The angles or the source do not fit this op.
        return False


def _routers(leaves: Leaves, module: Any, top_k: int) -> Iterator[Router]:
    scorer: Any = leaves.routers[module]
    linear = scorer if isinstance(scorer, torch.nn.Linear) else Dense(scorer.weight, getattr(scorer, "bias", None))
    block = leaves.parents[module]
    tensors = (each for part in (scorer, block) for each in (*part.parameters(False), *part.buffers(False)))
    biases = [each for each in tensors if each.shape == (len(module.down_proj),) and each is not linear.bias]
    scorings: tuple[Any, ...] = ("softmax", "sigmoid")
    for scale, bias, scoring, renormalizes in product(
        (1, *numbers_in(scorer, block)), (*biases, None), scorings, (True, False)
    ):
        yield Router(linear, top_k, renormalizes, scoring, choice_bias=bias, weight_scale=scale)


def _experts(leaves: Leaves, event: Event) -> Experts:
    module = event.module
    if not internals.has_plain_gate(module) or len(event.others) != 2:
        raise Unsupported("its experts have arithmetic of their own")

    def by_expert(chosen: Tensor, weights: Tensor) -> Tensor:
        return weights.new_zeros(len(chosen), len(module.down_proj)).scatter(1, chosen, weights)

    for router in _routers(leaves, module, event.others[0].shape[1]):
        if is_close(by_expert(*choose(router, router.linear.forward(event.input))), by_expert(*event.others)):
            return experts_of(module, router)
    raise Unsupported("its router is of no known kind")


def _runs(
    leaves: Leaves, events: list[Event], source: Tensor | None
) -> Iterator[tuple[list[Event], list[Event], Event]]:
    """For each op, the linears that read its input or the source, the norms after them, and its last call."""
    inputs: list[Event] = []
    norms: list[Event] = []
    for event in events:
        if event.module in leaves.norms:
            norms += [event] if inputs else []
        elif event.module in leaves.experts or (not inputs and event.output.shape[1] == 1):
            yield [], [], event
        elif not inputs or any(each is not None and is_close(event.input, each) for each in (inputs[0].input, source)):
            inputs.append(event)
        else:
            yield inputs, norms, event
            inputs, norms = [], []


def find_ops(leaves: Leaves, events: list[Event], probe: Probe, findings: Findings) -> list[Found]:
    found: list[Found] = []
    attentions = 0
    for inputs, norms, last in _runs(leaves, events, None if probe.source is None else probe.source[0]):
        if last.module in leaves.experts:
            found.append(Found(_experts(leaves, last), last.input, last.output))
        elif not inputs:
            mlps = [number for number, each in enumerate(found) if isinstance(each.op, MLP)]
            if not mlps:
                raise Unsupported("it has a gate that belongs to no MLP")
            op, x, output = found[mlps[-1]]
            found[mlps[-1]] = Found(replace(op, output_gate=last.module), x, output * last.output.sigmoid())
        elif mlp := _mlp(inputs, last):
            found.append(Found(mlp, inputs[0].input, last.output))
        elif attentions < len(findings.heads) and len(inputs) <= 3:
            x, softcap = inputs[0].input, findings.softcaps.get(attentions)
            tried = (
                replace(each, softcap=softcap)
                for each in _attentions(leaves, inputs, norms, last, findings.heads[attentions])
            )
            if (attention := next((each for each in tried if _computes(each, probe, x, last.output)), None)) is None:
                raise Unsupported("its attention is of no known kind")
            found.append(Found(attention, x, last.output))
            attentions += 1
        else:
            raise Unsupported("some of its linears make neither attention nor an MLP")
    if not attentions:
        raise Unsupported("it has no attention")
    return found
