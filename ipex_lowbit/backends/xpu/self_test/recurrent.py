"""The kernels of the short convolution and the delta net, against `mix`."""

import copy
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import Tensor

from ....spec import GatedDeltaNet, Recurrent
from ....spec.projections import features
from ....state import RecurrentState
from ...step import Segment, Step
from ...torch.recurrent import mix
from ..table import StepTable
from .samples import Pairs, Samples


def compare_recurrent(
    run: Callable[[Recurrent, Tensor, StepTable, int], Tensor], op: Recurrent, samples: Samples
) -> Pairs:
    """One sequence has more tokens than it keeps snapshots, and both come round their rings."""
    op = replace(op, conv=SimpleNamespace(weight=samples.like(op.conv.weight), bias=samples.like(op.conv.bias)))
    if isinstance(op, GatedDeltaNet):
        op = replace(op, a_log=samples.like(op.a_log, -1), dt_bias=samples.like(op.dt_bias), norm=samples.norm(op.norm))
    lengths, states = [3, 1], [RecurrentState(op, samples.device, keep) for keep in (2, 1)]
    for state in states:
        state.snapshots, state.origin = samples(*state.snapshots.shape, dtype=torch.float32), -1
    twins = [copy.copy(each) for each in states]
    for twin in twins:
        twin.snapshots = twin.snapshots.clone()
    projected = samples(sum(lengths), sum(features(each)[0] for each in op.inputs))
    segments = [Segment(tokens, recurrent_states=(state,)) for tokens, state in zip(lengths, states, strict=True)]
    got = run(op, projected, StepTable(Step(segments), samples.device), 0)
    expected = [mix(op, part.float(), twin) for part, twin in zip(projected.split(lengths), twins, strict=True)]
    memories = [(state.snapshots, twin.snapshots) for state, twin in zip(states, twins, strict=True)]
    return [(got, torch.cat(expected)), *memories]
