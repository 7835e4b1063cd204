"""transformers' cache layer, which is one padded rectangle, as a view of one state for each sequence."""

import copy
from collections.abc import Callable, Sequence
from itertools import repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor

from ..state import KVState, new_state
from ..state.codecs import Codec, default_codec
from ..state.outliers import outlier_channels
from ..transformers_internals import DynamicLayer
from .lazy import LazyTensor

Geometry = tuple[int, int, int, torch.device]  # The batch size, the KV heads, their size, and the device.
_KEYS, _VALUES = 0, 1


class KVLayer(DynamicLayer):
    """Behaves as transformers' dynamic and sliding layers do. `keys` and `values` decode on demand.

    The rectangle has `cumulative_length` columns. The first `unstored[i]` columns of row i are stored nowhere and read
    as zeros, and the rest are the tokens of `states[i]`.
    """

    supports_early_init = False

    def __init__(self, codec: Codec | None = None, sliding_window: int | None = None) -> None:
        self.codec = codec  # None until the first keys show which 16-bit type suits them.
        self.is_sliding, self._window, self._records_past = sliding_window is not None, sliding_window, False
        if sliding_window is not None:
            self.sliding_window = sliding_window
            self._sliding_window_tensor = torch.tensor(sliding_window)
        self.holds_image = False  # Cross attention's keys are no part of the text, and are never cropped.
        self.lazy_keys = False
        self.reset()

    def reset(self) -> None:
        self.is_initialized = False
        self.geometry: Geometry | None = None
        self.outliers: Tensor | None = None
        self._start_rows([])

    def _start_rows(self, states: list[KVState], unstored: list[int] | None = None) -> None:
        self.states, self.unstored = states, unstored or [0] * len(states)
        self._unmatched: list[Tensor] | None = None  # Assigned keys and values, while their shapes differ.
        self._rectangle: tuple[Any, list[Tensor]] | None = None  # The last result of `_rectangle_rows`, with its key.

    def _new_states(self) -> list[KVState]:
        assert self.codec is not None and self.geometry is not None
        states = [
            new_state(self.codec, *self.geometry[1:], self.outliers, self._window) for _ in range(self.geometry[0])
        ]
        for state in states if self._records_past else ():
            state.keep_past(True)
        return states

    def forget_tokens(self) -> None:
        self._start_rows(self._new_states())

    def _with_states(self, copy_state: Callable[[KVState], KVState]) -> "KVLayer":
        twin: Any = object.__new__(type(self))
        vars(twin).update(vars(self), states=list(map(copy_state, self.states)), _rectangle=None)
        return twin

    def __copy__(self) -> "KVLayer":
        """A shallow copy of a stock layer goes its own way, since that never writes in place. So must ours."""
        return self._with_states(KVState.clone)

    def __repr__(self) -> str:
        return f"KVLayer({self.codec.name if self.codec else 'empty'}, {self.cumulative_length} tokens)"

    @property
    def cumulative_length(self) -> int:
        return self.unstored[0] + self.states[0].length if self.states else 0

    @cumulative_length.setter
    def cumulative_length(self, length: int) -> None:
        """Code that evicts keys sets this, so that the positions go on from where they were."""
        if length != self.cumulative_length:
            rows = self.encoded() if self.states else None
            if rows is None or length < rows[_KEYS].shape[2]:
                raise ValueError(f"A cache layer's length cannot be set to {length}, given the keys that it holds.")
            self.hold(rows, length - rows[_KEYS].shape[2])

    @property
    def record_past(self) -> bool:
        return self._records_past

    @record_past.setter
    def record_past(self, wanted: bool) -> None:
        self._records_past = wanted
        for state in self.states:
            state.keep_past(wanted)

    @property
    def nbytes(self) -> int:
        """The memory allocated, spare room included."""
        return sum(state.nbytes for state in self.states)

    @property
    def in_view(self) -> int:
        """How many columns a new token can attend to."""
        origin = self.states[0].origin if self.states else 0
        held = self.cumulative_length - (origin and self.unstored[0] + origin)
        return held if self._window is None else min(held, self._window - 1)

    def prepare(self, geometry: Geometry, dtype: torch.dtype, find_outliers: Callable[[], Tensor | None]) -> None:
        """Starts an empty layer, or checks that a used one fits these keys."""
        if self._unmatched:
            raise ValueError("The cache's keys and values were set to different shapes.")
        if (length := self.cumulative_length) and geometry != self.geometry:
            assert self.geometry is not None
            held, given = ("batch size {}, {} heads of {} on {}".format(*each) for each in (self.geometry, geometry))
            raise ValueError(
                f"The cache holds keys of {held}, but this call has {given}: it belongs to another model or batch."
            )
        self.dtype, self._rectangle = dtype, None
        if length:
            return
        self.codec = self.codec or default_codec(dtype)
        self.geometry, self.device, self.is_initialized = geometry, geometry[3], True
        outliers = find_outliers() if self.codec.quantized else None
        self.outliers = None if outliers is None else outliers.to(self.device)
        self.forget_tokens()

    def skippable(self, leading_padding: Sequence[int], tokens: int) -> list[int]:
        """How many of each row's `tokens` new columns need no storing, given how many columns start it as padding."""
        length = self.cumulative_length
        return [
            0 if state.length else min(max(leading - length, 0), tokens)
            for state, leading in zip(self.states, leading_padding, strict=True)
        ]

    def skip_columns(self, columns: Sequence[int]) -> None:
        self.unstored = [held + new for held, new in zip(self.unstored, columns, strict=True)]

    def commit(self, tokens: int, skipped: Sequence[int] = ()) -> None:
        """Counts `tokens` new columns, once all but the `skipped` ones are written to the states."""
        if skipped:
            self.skip_columns(skipped)
        for state, skip in zip(self.states, skipped or repeat(0), strict=False):
            state.length += tokens - skip
        for state in self.states if self.is_sliding else ():
            state.trim()

    def _write(self, keys: Tensor, values: Tensor) -> None:
        assert self.codec is not None
        rows = self.codec.encode(keys.detach(), self.outliers), self.codec.encode(values.detach())
        for state, *own in zip(self.states, *rows, strict=True):
            state.reserve(keys.shape[2])
            state.write_rows(*own)

    def _gather(self, first: int, end: int) -> list[Tensor]:
        """The encoded keys and values of those columns, as [batch, heads, columns, row]."""
        rows = [
            state.rows(max(first - unstored, 0), max(end - unstored, 0))
            for state, unstored in zip(self.states, self.unstored, strict=True)
        ]
        if len(rows) == 1 and rows[0][_KEYS].shape[1] == end - first:
            return [each[None] for each in rows[0]]
        with torch.inference_mode(False):
            wholes = [each.new_zeros(len(rows), len(each), end - first, each.shape[2]) for each in rows[0]]
        for row, parts in enumerate(rows):
            for whole, part in zip(wholes, parts, strict=True):
                whole[row, :, end - first - part.shape[1] :] = part
        return wholes

    def _first_held(self) -> int:
        """The first column of `keys` and `values`."""
        if not self._records_past:
            return self.cumulative_length - self.in_view
        rows = zip(self.states, self.unstored, strict=True)
        return max((unstored + state.oldest for state, unstored in rows if state.oldest), default=0)

    def encoded(self) -> list[Tensor]:
        """The rows that hold `keys` and `values`."""
        return self._unmatched or self._gather(self._first_held(), self.cumulative_length)

    def _move_into(self, rows: list[Tensor], first: int) -> None:
        """Has the states go on inside `rows`, which hold the columns from `first` on."""
        for row, (state, unstored) in enumerate(zip(self.states, self.unstored, strict=True)):
            state.take_over(tuple(each[row, :, max(unstored - first, 0) :] for each in rows), max(first - unstored, 0))

    def _rectangle_rows(self) -> list[Tensor]:
        """The same as `encoded`, in memory that the states use themselves, so that an edit in place reaches them."""
        first, end = self._first_held(), self.cumulative_length
        only = self.states[0]
        if len(self.states) == 1 and self.unstored[0] <= first and len(only.runs(only.oldest, only.length)) == 1:
            return self.encoded()
        if self._rectangle is not None:
            (columns, buffers), rows = self._rectangle
            if columns == (first, end) and all(map(is_, buffers, (state.buffers for state in self.states))):
                return rows
        with torch.inference_mode(False):
            self._move_into(rows := [each.clone() for each in self.encoded()], first)
        self._rectangle = ((first, end), [state.buffers for state in self.states]), rows
        return rows

    def _decode(self, rows: Sequence[Tensor], which: int) -> Tensor:
        assert self.codec is not None and self.geometry is not None
        outliers = self.outliers if which == _KEYS else None
        return self.codec.decode(rows[which], self.geometry[2], outliers).to(self.dtype)

    def _read(self, which: int) -> Tensor:
        gives_views = self.codec is not None and self.codec.dtype == self.dtype and not self._unmatched
        return self._decode(self._rectangle_rows() if gives_views else self.encoded(), which)

    def _snapshot_of_keys(self) -> Callable[[], Tensor]:
        """A function that decodes the keys that are held now, even if more have been added by then."""
        twin = self._with_states(copy.copy)
        return lambda: twin._decode(twin.encoded(), _KEYS)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        if key_states.ndim != 4 or key_states.shape != value_states.shape:
            shapes = f"{tuple(key_states.shape)} and {tuple(value_states.shape)}"
            raise ValueError(f"Keys and values must both be [batch, heads, tokens, head_dim], not {shapes}.")
        batch, heads, _, head_dim = key_states.shape

        def find_outliers() -> Tensor | None:
            # No weights are at hand here. The first token is the one that is the same however the text is chunked.
            return outlier_channels(key_states[:, :, :1].abs().sum((0, 2)), head_dim // 2 * 2)

        self.prepare((batch, heads, head_dim, key_states.device), key_states.dtype, find_outliers)

    def in_view_with(self, tokens: int) -> tuple[Tensor, Tensor]:
        """The keys and values in view, and those of `tokens` columns that are written but not yet committed."""
        rows = self._gather(self.cumulative_length - self.in_view, self.cumulative_length + tokens)
        return self._decode(rows, _KEYS), self._decode(rows, _VALUES)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.lazy_initialization(key_states, value_states)
        self._write(key_states, value_states)
        tokens = key_states.shape[2]
        has_gradients = torch.is_grad_enabled() and (key_states.requires_grad or value_states.requires_grad)
        keys, values = self.in_view_with(0 if has_gradients else tokens)
        if has_gradients:
            keys, values = torch.cat([keys, key_states], 2), torch.cat([values, value_states], 2)
        self.commit(tokens)
        return keys, values

    @property
    def keys(self) -> Tensor | None:
        if self.geometry is None:
            return None
        batch, heads, head_dim, _ = self.geometry
        shape = (batch, heads, self.cumulative_length - self._first_held(), head_dim)
        return LazyTensor.of(self._snapshot_of_keys(), shape) if self.lazy_keys else self._read(_KEYS)

    @keys.setter
    def keys(self, states: Tensor | None) -> None:
        self._assign(_KEYS, states)

    @property
    def values(self) -> Tensor | None:
        return None if self.geometry is None else self._read(_VALUES)

    @values.setter
    def values(self, states: Tensor | None) -> None:
        self._assign(_VALUES, states)

    def _assign(self, which: int, states: Tensor | None) -> None:
        """Keys and values are assigned one after the other, so their shapes may differ for a while."""
        if states is None:
            return self.reset()
        if self.geometry is None:
            self.lazy_initialization(states, states)
        assert self.codec is not None and self.geometry is not None
        if states.ndim != 4 or (states.shape[1], states.shape[3], states.device) != self.geometry[1:]:
            raise ValueError(f"States of shape {tuple(states.shape)} on {states.device} do not fit this cache.")
        rows = list(self.encoded())
        rows[which] = self.codec.encode(states.detach(), self.outliers if which == _KEYS else None)
        self.hold(rows, self._first_held(), like=which)

    def hold(self, rows: list[Tensor], first: int, like: int = _KEYS) -> None:
        """Replaces all that is held by copies of encoded keys and values, of the columns from `first` on."""
        assert self.geometry is not None
        shape = rows[like].shape[:3]
        self.geometry = (shape[0], *self.geometry[1:])
        self.forget_tokens()
        with torch.inference_mode(False):
            own = [each.new_zeros(*shape, each.shape[3]) for each in rows]
        if rows[_KEYS].shape[:3] == rows[_VALUES].shape[:3]:
            for target, source in zip(own, rows, strict=True):
                target.copy_(source)
        else:
            self._unmatched = rows
        self._move_into(own, first)
        for state in self.states:
            state.length = first + shape[2]

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.in_view + query_length, self.cumulative_length - self.in_view

    def get_max_length(self) -> int:
        return -1 if self._window is None else self._window

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes the number of tokens to remove as a negative number, not {tokens_to_remove}.")
        if self.holds_image:
            return
        columns = min(-int(tokens_to_remove), self.cumulative_length)
        counts = [min(columns, state.length) for state in self.states]
        if not all(state.can_crop(count) for state, count in zip(self.states, counts, strict=True)):
            raise RuntimeError(
                "A sliding layer no longer holds the tokens to go back to: call activate_past_recording() first."
            )
        self.skip_columns([count - columns for count in counts])
        for state, count in zip(self.states, counts, strict=True):
            state.crop(count)
            state.trim()

    def batch_select_indices(self, indices: Any) -> None:
        if self.geometry is None:
            return
        on_host = indices.cpu() if isinstance(indices, Tensor) else indices
        chosen = torch.arange(self.geometry[0], device="cpu")[on_host].view(-1).tolist()
        first_use = {row: place for place, row in reversed(list(enumerate(chosen)))}
        states = [self.states[row] for row in chosen]
        for place, (row, state) in enumerate(zip(chosen, states, strict=True)):
            if first_use[row] != place:
                states[place] = state.share(state.length) if self.holds_image and state.length else state.clone()
        self._start_rows(states, [self.unstored[row] for row in chosen])
        self.geometry = (len(chosen), *self.geometry[1:])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices([row for row in range(len(self.states)) for _ in range(repeats)])
