"""All that lies between an attention's projections: Triton for segments of a few tokens, and SDPA for the others."""

from dataclasses import replace
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats import BLOCK
from ...spec import Attention
from ...spec.projections import base_of
from ..step import Segment
from ..torch.attention import attend
from ..torch.linear import joined
from ..torch.runner import TorchRunner
from ..verification import verified
from .device import kernels
from .operands import Inputs, Outputs, Update
from .residual import add_and_normalize
from .self_test.attention import compare_attention
from .self_test.samples import Samples, path_name
from .table import FEW_TOKENS, StepTable

_SEPARATE_CALLS = 4  # Up to this many sequences of different lengths get an SDPA call each.
_MOST_PADDED_WORK = 8


def rotary_kind_of(op: Attention, table: StepTable, kind: int) -> int | None:
    return kind if table.angle_layouts and op.rope is not None and not op.is_cross else None


def can_rotate(op: Attention, table: StepTable) -> bool:
    """Whether the last kernel makes all of the output, in whole blocks, and so can rotate it."""
    return len(table.few) == table.starts[-1] and not op.head_dim % BLOCK


def kernels_work(
    runner: TorchRunner,
    op: Attention,
    table: StepTable,
    index: int,
    kind: int | None,
    dtype: torch.dtype,
    rotates: bool,
) -> bool:
    codec, outliers = table.state_layouts[index] if table.state_layouts else (None, 0)
    path = path_name(
        "Triton attention", dtype, heads=f"{op.heads} on {op.kv_heads} of {op.head_dim}", cache=codec and codec.name,
        outlier_channels=outliers, rope=kind is not None and f"{op.rope} by {op.angles} {table.angle_layouts[kind][0]}",
        biases=sum(base_of(each).bias is not None for each in op.qkv), q_norm=op.q_norm, k_norm=op.k_norm,
        v_norm=op.v_norm, causal=op.causal, window=op.window, softcap=op.softcap, sinks=op.sinks, gated=op.gated,
        cross=op.is_cross, borrowed=bool(op.borrowed_heads), mask=table.mask_dtype(op.is_cross), rotation=rotates,
    )  # fmt: skip

    def run(op: Attention, projected: list[Outputs], table: StepTable, rotation: Tensor | None) -> Tensor:
        return mix_heads(runner, op, projected, table, 0, None if kind is None else 0, rotation).values

    return verified(
        path,
        table.device,
        lambda: compare_attention(run, op, table, index, kind, rotates, Samples(table.device, dtype)),
    )


def _queries_keys_values(
    runner: TorchRunner, op: Attention, projected: list[Outputs]
) -> tuple[Attention, list[Outputs]]:
    """Splits the projections, and applies the norms that span heads. Returns the op without those."""
    qkv = projected
    if len(projected) == 1 and not op.is_cross and not op.borrowed_heads:
        keys = op.kv_heads * op.head_dim
        qkv = projected[0].split([projected[0].values.shape[1] - 2 * keys, keys, keys])
    elif len(projected) == 2:
        qkv = [*projected, projected[1]]
    if op.qk_norm_scope == "head":
        return op, qkv
    if op.split_norms:
        normed = runner.normalize_across_ranks(op, *(each.with_bias()[:, None] for each in qkv[:2]))
        qkv = [*(Outputs(each[:, 0]) for each in normed), qkv[2]]
    else:
        qkv = [
            each if norm is None else Outputs(add_and_normalize(None, Update(each, norm))[0])
            for each, norm in zip(qkv, (op.q_norm, op.k_norm, None), strict=False)
        ]
    return replace(op, q_norm=None, k_norm=None), qkv


def mix_heads(
    runner: TorchRunner,
    op: Attention,
    projected: list[Outputs],
    table: StepTable,
    index: int,
    kind: int | None,
    rotation: Tensor | None,
) -> Inputs:
    """Returns the input of the op's last projection. `index` picks each sequence's state, and `kind` its angles."""
    op, qkv = _queries_keys_values(runner, op, projected)
    if not table.state_layouts:
        return Inputs(_gated(op, qkv[0], _without_states(runner, op, qkv, table, kind), slice(None)))
    longest = None if table.is_recorded else max(each.states[index].in_view for each in table.segments)
    begun = kernels().write_and_attend(op, qkv, table, index, kind, longest)
    out = kernels().attend_to_new(op, begun, qkv[0], table, index, rotation) if table.few else None
    parts = []
    for segment, first in zip(table.segments, table.starts, strict=False):
        if segment.tokens > FEW_TOKENS:
            rows, new_keys = slice(first, first + segment.tokens), 0 if op.is_cross else segment.tokens
            attended = runner.attend_to_state(op, segment, segment.states[index], begun.heads[None, rows], new_keys)
            parts.append(_gated(op, qkv[0], attended[0].flatten(1), rows))
            if out is not None:
                out[rows] = parts.pop()
    return Inputs(joined(parts, 0) if out is None else out, rotation is not None)


def _gated(op: Attention, q: Outputs, attended: Tensor, rows: slice) -> Tensor:
    if not op.gated:
        return attended
    gates = Outputs(q.values[rows], q.bias).with_bias().unflatten(1, (-1, 2, op.head_dim))[:, :, 1]
    return attended * gates.sigmoid().flatten(1)


def _without_states(
    runner: TorchRunner, op: Attention, qkv: list[Outputs], table: StepTable, kind: int | None
) -> Tensor:
    """Attends within each segment, as an encoder does."""
    segments, counts = table.segments, [op.heads, op.kv_heads, op.kv_heads]
    parts = (op.q_norm, op.k_norm, op.v_norm, kind, *(each.bias for each in qkv))
    if op.gated or any(each is not None for each in parts):
        heads = kernels().write_and_attend(op, qkv, table, 0, kind, 0).heads.split(counts, 1)
    else:
        heads = [each.values.unflatten(1, (count, -1)) for each, count in zip(qkv, counts, strict=True)]
    lengths = [each.tokens for each in segments]
    if all(each.mask is None and each.visible is None for each in segments):
        if len(set(lengths)) == 1:
            batch = (each.unflatten(0, (len(lengths), -1)).transpose(1, 2) for each in heads)
            return attend(op, *batch).transpose(1, 2).reshape(sum(lengths), -1)
        is_worth_it = len(lengths) * max(lengths) ** 2 <= _MOST_PADDED_WORK * sum(each**2 for each in lengths)
        if len(lengths) > _SEPARATE_CALLS and is_worth_it and not op.softcap and op.scale > 1e-3:
            return _as_rectangle(op, torch.cat(heads, 1), table)

    def alone(segment: Segment, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return runner.attend(op, replace(segment, rotaries=()), None, 0, q[None], k[None], v[None])[0].flatten(1)

    return joined(list(map(alone, segments, *(each.split(lengths) for each in heads))), 0)


def _as_rectangle(op: Attention, heads: Tensor, table: StepTable) -> Tensor:
    """Pads sequences of different lengths for one SDPA call.

    A mask for each sequence has rank 4, which has lost the device. So each head gets one more channel instead, in which
    the queries and the keys of padding have a product that no score can make up for.
    """
    (tokens, _, dim), longest = heads.shape, max(each.tokens for each in table.segments)
    spans = [range(first, first + each.tokens) for each, first in zip(table.segments, table.starts, strict=False)]
    sources = chain.from_iterable([*span, *[tokens] * (longest - len(span))] for span in spans)
    places = chain.from_iterable(range(row * longest, row * longest + len(span)) for row, span in enumerate(spans))
    indices = torch.tensor([*sources, *places], device="cpu").to(heads.device, non_blocking=True)
    heads = F.pad(heads, (0, 16 + -dim % 16, 0, 0, 0, 1))
    heads[:, : op.heads, dim].fill_(256)
    heads[-1, op.heads : op.heads + op.kv_heads, dim].fill_(-60000)
    rectangle = heads.index_select(0, indices[:-tokens]).unflatten(0, (-1, longest)).transpose(1, 2)
    attended = attend(op, *rectangle.split([op.heads, op.kv_heads, op.kv_heads], 1))
    return attended.transpose(1, 2)[..., :dim].flatten(0, 1).index_select(0, indices[-tokens:]).flatten(1)
