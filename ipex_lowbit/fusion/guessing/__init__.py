"""Guesses the description of a layer that nobody has described.

A stand-in runs a few tokens while its linears, norms and experts are watched (`trace`). The ops (`ops`) and what lies
between them (`frames`) are read from those numbers, and names play no part. Numbers cannot show what starts only at a
large value or late in a text, so the stock forward must also call nothing that could do that (`audit`).
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ... import transformers_internals as internals
from ...errors import Unsupported
from ...spec import Layer
from ...spec.checks import check_layer
from ..signature import ENCODER_NAMES
from ..stand_in import Random, main_output, set_option, stand_in_for
from .audit import audit, require_accounted_for
from .frames import layer_around
from .leaves import Leaves, may_be_layer
from .ops import find_ops
from .probe import OFFERED, Probe
from .template import filled, template_of
from .trace import trace

__all__ = ["Guess", "guess", "may_be_layer"]


@dataclass(frozen=True, eq=False)
class Guess:
    """Describes the layer that it was made for, and any with the same classes and settings."""

    template: Any
    tuple_length: int
    arguments: frozenset[str]  # Those that the fused layer treats as the stock forward does.
    angles: int  # The size of the cos and sin that it was given.
    rope_is_optional: bool  # Given no angles, it turns nothing.
    follows_is_causal: bool

    def __call__(self, layer: nn.Module) -> Layer:
        return filled(self.template, layer)


def guess(layer: nn.Module) -> Guess:
    """Raises `Unsupported` with the reason, unless a description has passed every check."""
    try:
        return _guess(layer)
    except Unsupported:
        raise
    except Exception as error:  # An unknown layer may hold and return anything.
        raise Unsupported(f"it cannot be probed ({error!r:.200})") from error


def _guess(layer: nn.Module) -> Guess:
    live, eager = stand_in_for(layer, Random()), stand_in_for(layer, Random())
    set_option(eager, internals.ATTENTION_SETTING, "eager")
    leaves = Leaves(eager)
    probe = Probe.that_runs(eager, leaves.width)
    layer_idx = probe.cache_place(eager)
    findings = audit(leaves, live, probe, layer_idx is not None)
    events, output = trace(leaves, lambda: probe.run(eager))
    expected, tuple_length = main_output(output)
    if getattr(expected, "shape", None) != probe.x.shape:
        raise Unsupported("its forward does not return hidden states of its input's shape")

    try:
        ops = find_ops(leaves, events, probe, findings)
    except Unsupported:
        probe = replace(probe, mask=None)  # It may take a mask that it never applies.
        ops = find_ops(leaves, events, probe, findings)
    description = layer_around(leaves, ops, events, probe.x[0], expected[0]).with_attention(layer_idx=layer_idx)
    check_layer(description)
    require_accounted_for(findings, description)
    if len({each.op.source for each in description.attentions}) != len(description.attentions):
        raise Unsupported("it has two attentions of one kind")
    if not any(each.op.is_cross for each in description.attentions):
        probe = replace(probe, source=None)
    probe.require_agreement(eager, description)

    template = template_of(description, eager)
    causal, follows_is_causal = probe.rule_without_mask(live, filled(template, live))
    arguments = {*OFFERED, "is_causal", *(ENCODER_NAMES if probe.source is not None else ())}
    return Guess(
        template_of(description.with_masking(causal, None), eager),
        tuple_length,
        frozenset(arguments - {"attention_mask"} if probe.mask is None else arguments),
        probe.angles[0].shape[-1],
        probe.runs_without_angles(eager, description),
        follows_is_causal,
    )
