"""The attention kernels, against the plain runner on the same projections."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ....formats.rotated import rotate
from ....spec import Attention, Layer, Norm, Stack, Sublayer
from ....spec.projections import base_of, features
from ....state import KVState, SlidingWindowState
from ....state.codecs import Codec
from ...step import Segment, Step
from ...torch.ops import normalize
from ...torch.runner import TorchRunner
from ..operands import Outputs
from ..table import StepTable
from .samples import Pairs, Samples

_TOKENS, _PASTS = (2, 1), (131, 3)  # The first has two splits of keys.
Attend = Callable[[Attention, list[Outputs], StepTable, Tensor | None], Tensor]


class _Reference(TorchRunner):
    """Is given the op's projections, and leaves out its last."""

    def __init__(self, op: Attention, projected: list[Outputs]) -> None:
        super().__init__(Stack([Layer([Sublayer(None, op)])]))
        self.dtype = projected[0].values.dtype
        self.op, self.given = op, [values.float() + (0 if bias is None else bias) for values, bias in projected]

    def _adapted(self, projections: Sequence[nn.Module], x: Tensor) -> Tensor:
        return x if projections[0] is self.op.out else torch.cat(self.given, 1)[None]

    def normalize(self, norm: Norm, x: Tensor) -> Tensor:
        """A norm across heads is a launch of its own, whose result is rounded."""
        is_rounded = self.op.qk_norm_scope == "width" and norm is not self.op.v_norm
        return normalize(norm, x).to(self.dtype if is_rounded else x.dtype).to(x.dtype)

    def attended(self, segments: list[Segment]) -> Tensor:
        return self._attention(self.op, self.given[0][None], Step(segments), 0)[0]


def _state(op: Attention, codec: Codec, outlier_count: int, past: int, tokens: int, samples: Samples) -> KVState:
    """A ring whose last row is the first new token's."""
    outliers = torch.arange(outlier_count, dtype=torch.int32, device="cpu").repeat(op.kv_heads, 1).to(samples.device)
    state = SlidingWindowState(
        past + 1, codec, op.kv_heads, op.head_dim, samples.device, outliers if outlier_count else None
    )
    state.reserve(past + tokens)
    state.length = state.capacity - 1 - past
    state.write(*samples(2, op.kv_heads, past + tokens * bool(op.borrowed_heads), op.head_dim))
    state.length += past
    return state


def _segment(op: Attention, like: StepTable, index: int, kind: int | None, number: int, samples: Samples) -> Segment:
    segment, past = Segment(_TOKENS[number], rotary_row=number), _PASTS[number]
    if kind is not None:
        size, dtype = like.angle_layouts[kind]
        segment.rotaries = ((samples(2, size, dtype=dtype) * 0.7, samples(2, size, dtype=dtype) * 0.7),)
    if like.state_layouts:
        segment.states = (state := _state(op, *like.state_layouts[index], past, segment.tokens, samples),)
        if (mask_dtype := like.mask_dtype(op.is_cross)) is not None:
            mask = samples(op.heads, segment.tokens, past + segment.tokens * (not op.is_cross), mean=1)
            mask[..., 0].fill_(1)  # What a query gets that sees no key is not defined.
            segment.mask = segment.cross_mask = mask > 0 if mask_dtype == torch.bool else mask.to(mask_dtype)
        elif not number:
            segment.visible = samples(state.length - 9, mean=1) > 0
    return segment


def _written_pairs(state: KVState, exact: tuple[Tensor, Tensor]) -> Pairs:
    codec, pairs = state.codec, []
    written = state.read(state.length, state.length + exact[0].shape[1])
    for got, source, channels in zip(written, exact, (state.outliers, None), strict=True):
        got, expected = got.float(), codec.decode(codec.encode(source, channels), state.head_dim, channels).float()
        # A tie may round either way, so a row that is as close to its source as the reference's counts as equal.
        ours, theirs = ((each - source).norm(dim=-1, keepdim=True) for each in (got, expected))
        pairs.append((torch.where(ours <= 1.05 * theirs, expected, got), expected))
    return pairs


def compare_attention(
    attend: Attend, op: Attention, like: StepTable, index: int, kind: int | None, rotates: bool, samples: Samples
) -> Pairs:
    """Runs a ragged step whose states, masks and angles are of the same kinds as those of `like`."""
    op = replace(op, **{name: samples.norm(getattr(op, name)) for name in ("q_norm", "k_norm", "v_norm")})
    op = replace(op, sinks=samples.like(op.sinks), split_norms=None)
    op = op if like.state_layouts else replace(op, scale=op.head_dim**-0.5)  # It is then SDPA's, and no kernel's.
    segments = [_segment(op, like, index, kind, number, samples) for number in range(len(_TOKENS))]
    projected = [
        Outputs(samples(sum(_TOKENS), features(each)[0]), samples.like(base_of(each).bias))
        for each in op.linear_groups[0]
    ]
    rotation = samples(op.heads * op.head_dim, dtype=torch.float32, mean=1, spread=0.25) if rotates else None
    got = attend(op, projected, StepTable(Step(segments), samples.device), rotation)

    # The reference attends to the rows that the kernel wrote, and those are compared by themselves.
    pairs: Pairs = []
    for segment in (each for each in segments if each.states):
        state: Any = copy.copy(segment.states[0])
        state.write = lambda *exact, state=state: pairs.extend(_written_pairs(state, exact))
        segment.states = (state,)
    expected = _Reference(op, projected).attended(segments)
    return [*pairs, (got, expected if rotation is None else rotate(expected * rotation))]
