"""A step's token ids, lengths and addresses as one table on the device.

The kernels find each sequence's buffers through it. So one launch serves a whole ragged batch, and a recorded graph
serves any later step with as many sequences, wherever their states lie and however long they have grown.
"""

from array import array
from functools import cached_property
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor

from ...errors import Unsupported
from ...state import KVState
from ..step import Segment, Step

FEW_TOKENS = 8  # A segment of up to this many attends in Triton, and a longer one in SDPA, on the matrix engine.
# A segment: its first token and their count; `visible` and its length; each mask, and its steps by head and by token.
SEGMENT_FIELDS = 10
# A key-value state: its keys, values and outlier channels; its capacity and its rows for each head; the row of the
# first token in view; the number in view; its length.
STATE_FIELDS = 8
# A recurrent state: its snapshots, the current one's number, and how many it keeps.
RECURRENT_FIELDS = 4
_TO_SIGNED = 2**63  # Intel's device addresses have their highest bit set.


def _layout_of(state: KVState) -> tuple[Any, int]:
    return state.codec, 0 if state.outliers is None else state.outliers.shape[1]


def _common(values: set[Any], what: str) -> Any:
    if len(values) > 1:
        raise Unsupported(f"the sequences of a step differ in their {what}")
    return values.pop()


class StepTable:
    """It is written and sent to the device when a kernel first asks for it."""

    def __init__(self, step: Step, device: torch.device) -> None:
        self.step, self.segments, self.device = step, step.segments, device
        self.starts = list(accumulate((each.tokens for each in self.segments), initial=0))
        self.host_reads: list[str] = []  # What has run with this step's lengths from the host, and cannot be replayed.
        self.is_recorded = False  # Its launches must also suit later steps.
        self._owners: list[Tensor] = []

    @cached_property
    def few(self) -> list[int]:
        """The tokens that attend in Triton."""
        pairs = zip(self.segments, self.starts, strict=False)
        return [
            first + n for each, first in pairs if each.states and each.tokens <= FEW_TOKENS for n in range(each.tokens)
        ]

    @cached_property
    def state_layouts(self) -> tuple[tuple[Any, int], ...]:
        """The codec and the number of outlier channels of each state."""
        return _common({tuple(map(_layout_of, each.states)) for each in self.segments}, "cache formats")

    @cached_property
    def angle_layouts(self) -> tuple[tuple[int, torch.dtype], ...]:
        layouts = {tuple((cos.shape[-1], cos.dtype) for cos, _ in each.rotaries) for each in self.segments}
        return _common(layouts, "angles")

    def mask_dtype(self, is_cross: bool) -> torch.dtype | None:
        masks = (each.cross_mask if is_cross else each.mask for each in self.segments if each.states)
        return _common({None if each is None else each.dtype for each in masks} or {None}, "kinds of mask")

    def _address(self, tensor: Tensor, offset: int = 0) -> int:
        if tensor.device != self.device:
            raise RuntimeError(f"A step on {self.device} is given a tensor on {tensor.device}.")
        self._owners.append(tensor)
        return (tensor.data_ptr() + offset + _TO_SIGNED) % 2**64 - _TO_SIGNED

    def _mask_fields(self, mask: Tensor | None) -> tuple[int, ...]:
        if mask is None:
            return 0, 0, 0
        mask = mask if mask.stride(-1) == 1 else mask.contiguous()
        return self._address(mask), *(mask.stride(axis) * (mask.shape[axis] > 1) for axis in (0, 1))

    def _segment_record(self, segment: Segment, first: int) -> tuple[int, ...]:
        if not segment.states:
            return first, segment.tokens, *[0] * (SEGMENT_FIELDS - 2)
        visible = (
            (0, 0) if segment.visible is None else (self._address(segment.visible.contiguous()), len(segment.visible))
        )
        return first, segment.tokens, *visible, *self._mask_fields(segment.mask), *self._mask_fields(segment.cross_mask)

    def _state_record(self, state: KVState) -> tuple[int, ...]:
        if not state.buffers:
            return (0,) * STATE_FIELDS
        (keys, values), in_view = state.buffers, state.in_view
        outliers = 0 if state.outliers is None else self._address(state.outliers.contiguous())
        rows = state.capacity, values.stride(0) // values.shape[2], state.row_of(state.length - in_view)
        return self._address(keys), self._address(values), outliers, *rows, in_view, state.length

    def _angle_records(self, kind: int) -> list[int]:
        (size, dtype), dense, fields = self.angle_layouts[kind], dict[int, Tensor](), []
        for segment in self.segments:
            for table in segment.rotaries[kind]:
                if id(table) not in dense:
                    dense[id(table)] = table.to(dtype).contiguous()
                fields.append(self._address(dense[id(table)], segment.rotary_row * size * dtype.itemsize))
        return fields

    @cached_property
    def _written(self) -> tuple[Tensor, dict[tuple[str, int], slice]]:
        segments, places = self.segments, [-1] * self.starts[-1]
        for place, token in enumerate(self.few):
            places[token] = place
        sections: dict[tuple[str, int], Any] = {
            ("ids", 0): self.step.ids,
            ("owners", 0): chain.from_iterable([number] * each.tokens for number, each in enumerate(segments)),
            ("few", 0): self.few,
            ("places", 0): places,
            ("segments", 0): chain.from_iterable(map(self._segment_record, segments, self.starts)),
        }
        for kind in range(len(self.angle_layouts)):
            sections["angles", kind] = self._angle_records(kind)
        for number, states in enumerate(zip(*(each.states for each in segments), strict=True)):
            sections["states", number] = chain.from_iterable(map(self._state_record, states))
        for number, memories in enumerate(zip(*(each.recurrent_states for each in segments), strict=True)):
            records = [(self._address(each.snapshots), each.current, each.keep, 0) for each in memories]
            sections["recurrent", number] = chain.from_iterable(records)
        numbers, spans = array("q"), {}
        for name, fields in sections.items():
            start = len(numbers)
            numbers.extend(fields)
            spans[name] = slice(start, len(numbers))
            numbers.extend([0] * (len(numbers) % 2))  # Triton compiles a kernel again for each alignment.
        return torch.frombuffer(numbers, dtype=torch.int64), spans

    @property
    def on_host(self) -> Tensor:
        return self._written[0]

    @cached_property
    def on_device(self) -> Tensor:
        """A graph puts its own buffer here."""
        return self.on_host.to(self.device, non_blocking=True)

    def section(self, name: str, number: int = 0) -> Tensor:
        return self.on_device[self._written[1][name, number]]
