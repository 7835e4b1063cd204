"""A step's segments as the `Sequence` structures of csrc/api.h."""

from typing import Any

import torch
from torch import Tensor

from ...errors import Unsupported
from ...state import KVState
from ..step import Segment
from . import header
from .abi import address, alias, array


def floats(tensor: Tensor | None) -> Tensor | None:
    """The tensor in a form that the core reads."""
    return None if tensor is None else (tensor if tensor.dtype in header.DTYPES else tensor.float()).contiguous()


def _state(state: KVState, owners: list[Any]) -> header.KVState:
    keys, values = state.buffers
    outliers = state.outliers
    owners.append((keys, values, outliers))
    return header.KVState(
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


def _rotary(cos: Tensor, sin: Tensor, owners: list[Any]) -> header.Rotary:
    rows, dim = shape = cos.shape
    return header.Rotary(
        cos=array(floats(cos), owners, shape), sin=array(floats(sin), owners, shape), rows=rows, dim=dim
    )


def _mask(mask: Tensor, owners: list[Any]) -> header.Mask:
    mask = alias(mask if mask.dtype in header.MASK_DTYPES else mask.float())
    owners.append(mask := mask if mask.stride(2) == 1 else mask.contiguous())
    head_stride, token_stride = (mask.stride(axis) if mask.shape[axis] > 1 else 0 for axis in (0, 1))
    entries = header.Array(data=address(mask), dtype=header.MASK_DTYPES[mask.dtype])
    return header.Mask(entries=entries, head_stride=head_stride, token_stride=token_stride)


class NativeSegment:
    """A segment's structure, with the memory that it points into. Decoding changes only its counts."""

    def __init__(self, segment: Segment) -> None:
        self.struct, self.owners = header.Sequence(source_tokens=segment.source_tokens), list[Any]()
        self.states: Any = ()
        self.rotaries: Any = ()
        if segment.mask is not None:
            self.struct.mask = _mask(segment.mask, self.owners)
        if segment.cross_mask is not None:
            self.struct.cross_mask = _mask(segment.cross_mask, self.owners)
        if segment.visible is not None:
            self.owners.append(visible := alias(segment.visible).contiguous())
            if visible.dtype != torch.bool:
                raise Unsupported(f"the visible keys are {visible.dtype}")
            self.struct.visible, self.struct.visible_count = address(visible), visible.numel()

    def update(self, segment: Segment, own_state: int | None, cross_state: int | None) -> header.Sequence:
        """The two numbers say which state holds the past of self attention, and of cross attention."""
        struct, states = self.struct, segment.states
        if states is not self.states:
            owners: list[Any] = []
            struct.states = (header.KVState * len(states))(*[_state(each, owners) for each in states])
            struct.state_count, self.states, self.state_owners = len(states), states, owners
        if segment.rotaries is not self.rotaries:
            owners, rotaries = [], segment.rotaries
            struct.rotaries = (header.Rotary * len(rotaries))(*[_rotary(*each, owners) for each in rotaries])
            struct.rotary_count, self.rotaries, self.rotary_owners = len(rotaries), rotaries, owners
        struct.tokens, struct.rotary_row = segment.tokens, segment.rotary_row
        if states and own_state is not None:
            struct.past = states[own_state].length
        if states and cross_state is not None:
            struct.source_past = states[cross_state].length
        return struct
