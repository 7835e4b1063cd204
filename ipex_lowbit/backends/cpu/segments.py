"""A step's segments as the `Sequence` structures of csrc/api.h."""

from collections.abc import Sequence
from ctypes import addressof
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import Unsupported
from ...state import KVState, RecurrentState
from ..step import Segment, SharedSegments
from . import header
from .abi import address, alias, array


def floats(tensor: Tensor | None) -> Tensor | None:
    """The tensor in a form that the core reads."""
    return None if tensor is None else (tensor if tensor.dtype in header.DTYPES else tensor.float()).contiguous()


def _state(state: KVState) -> header.KVState:
    """A state is described once for each pair of buffers."""
    (keys, values), outliers = state.buffers, state.outliers
    state.native = header.KVState(
        owners=(keys, values, outliers),
        keys=address(keys),
        values=address(values),
        format=header.CACHE_NUMBERS[state.codec.name],
        heads=state.heads,
        head_dim=state.head_dim,
        capacity=keys.shape[1],
        head_rows=max(keys.stride(0) // keys.shape[2], keys.shape[1]),
        origin=state.origin,
        window=min(state.window or 0, 2**31 - 1),
        outliers=None if outliers is None else address(outliers),
        outlier_count=0 if outliers is None else outliers.shape[1],
    )
    return state.native


def _recurrent_state(state: RecurrentState) -> header.RecurrentState:
    slots, size = state.snapshots.shape
    return header.RecurrentState(
        owners=state.snapshots,
        snapshots=address(state.snapshots),
        floats=size,
        slots=slots,
        origin=state.origin,
        keep=state.keep,
    )


def _rotary(cos: Tensor, sin: Tensor, owners: list[Any]) -> header.Rotary:
    shape = cos.shape
    rows, dim = shape[:-1].numel(), shape[-1]
    return header.Rotary(
        cos=array(floats(cos), owners, shape), sin=array(floats(sin), owners, shape), rows=rows, dim=dim
    )


def _mask(mask: Tensor, owners: list[Any]) -> header.Mask:
    mask = alias(mask if mask.dtype in header.MASK_DTYPES else mask.float())
    owners.append(mask := mask if mask.stride(2) == 1 else mask.contiguous())
    head_stride, token_stride = (mask.stride(axis) if mask.shape[axis] > 1 else 0 for axis in (0, 1))
    entries = header.Array(data=address(mask), dtype=header.MASK_DTYPES[mask.dtype])
    return header.Mask(entries=entries, head_stride=head_stride, token_stride=token_stride)


def _table(structs: list[Any], owners: list[Any]) -> int:
    """The address of those structures in a row."""
    table = (type(structs[0]) * len(structs))(*structs)
    owners.append((structs, table))
    return addressof(table)


def sequences(segments: Sequence[Segment], own_state: int | None, cross_state: int | None, owners: list[Any]) -> Any:
    """The two numbers say which state of a segment holds the past of self attention, and that of cross attention."""
    if type(segments) is not SharedSegments:
        described = _without_states(segments, own_state, cross_state)
    elif (described := segments.native) is None:
        described = segments.native = _without_states(segments, own_state, cross_state)
    owners.append(described)
    for struct, segment in zip(described.structs, segments, strict=True):
        if len(states := segment.states) == 1:
            owners.append(native := states[0].native or _state(states[0]))
            struct.states, struct.state_count = addressof(native), 1
        elif states:
            struct.states = _table([state.native or _state(state) for state in states], owners)
            struct.state_count = len(states)
    return described.table


class _Described(NamedTuple):
    table: Any
    structs: list[header.Sequence]  # The table's entries.
    owners: list[Any]


def _without_states(segments: Sequence[Segment], own_state: int | None, cross_state: int | None) -> _Described:
    table, rotaries, rotary_table = (header.Sequence * len(segments))(), None, None
    structs, owners = table[:], list[Any]()
    for struct, segment in zip(structs, segments, strict=True):
        struct.tokens = segment.tokens
        if states := segment.states:
            if own_state is not None:
                struct.past = states[own_state].length
            if cross_state is not None:
                struct.source_past = states[cross_state].length
        if recurrent := segment.recurrent_states:
            struct.recurrent_states = _table(list(map(_recurrent_state, recurrent)), owners)
            struct.recurrent_state_count, struct.past = len(recurrent), recurrent[0].length
        if segment.rotaries:
            if segment.rotaries is not rotaries:  # The rows of a padded batch share one table.
                rotaries = segment.rotaries
                rotary_table = _table([_rotary(*each, owners) for each in rotaries], owners)
            struct.rotaries, struct.rotary_count = rotary_table, len(segment.rotaries)
            struct.rotary_row = segment.rotary_row
        if segment.source_tokens:
            struct.source_tokens = segment.source_tokens
        if segment.mask is not None:
            struct.mask = _mask(segment.mask, owners)
        if segment.cross_mask is not None:
            struct.cross_mask = _mask(segment.cross_mask, owners)
        if segment.visible is not None:
            owners.append(visible := alias(segment.visible).contiguous())
            if visible.dtype != torch.bool:
                raise Unsupported(f"the visible keys are {visible.dtype}")
            struct.visible, struct.visible_count = address(visible), visible.numel()
    return _Described(table, structs, owners)
