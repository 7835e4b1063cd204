"""One layer's keys and values, in preallocated buffers that are written in place."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..state.codecs import Codec, default_codec
from ..state.outliers import outlier_channels
from ..transformers_internals import DynamicLayer
from .lazy import LazyTensor

_SPARE_TOKENS = 64


class KVLayer(DynamicLayer):
    """Behaves as transformers' dynamic and sliding layers do. `keys` and `values` decode on demand.

    The buffers are [batch, heads, capacity, row], and tokens `start` to `end` of them are held. A back end calls
    `reserve`, writes from `end` on, and calls `commit`.
    """

    supports_early_init = False

    def __init__(self, codec: Codec | None = None, sliding_window: int | None = None) -> None:
        self.codec = codec  # None until the first keys show which 16-bit type suits them.
        self.is_sliding = sliding_window is not None
        if sliding_window is not None:
            self.sliding_window = sliding_window
            self._sliding_window_tensor = torch.tensor(sliding_window)
        self.record_past = False
        self.holds_image = False  # Cross attention's keys are no part of the text, and are never cropped.
        self.lazy_keys = False
        self.reset()

    def reset(self) -> None:
        self.is_initialized = False
        self.key_rows = self.value_rows = torch.empty(0, 0, 0, 0, dtype=torch.uint8)
        self.wide: Tensor | None = None
        self.geometry: tuple[int, int, int, torch.device] | None = None  # batch, heads, head_dim, device
        self.start = self.end = self.capacity = self.cumulative_length = 0

    def forget_tokens(self) -> None:
        self.start = self.end = self.cumulative_length = 0

    def __repr__(self) -> str:
        return f"KVLayer({self.codec.name if self.codec else 'empty'}, {self.cumulative_length} tokens)"

    @property
    def nbytes(self) -> int:
        """The memory allocated, spare room included."""
        return self.key_rows.nbytes + self.value_rows.nbytes

    @property
    def in_view(self) -> int:
        """How many of the held tokens a new one can attend to."""
        held = self.end - self.start
        return min(held, self.sliding_window - 1) if self.is_sliding else held

    def prepare(
        self, geometry: tuple[int, int, int, torch.device], dtype: torch.dtype, wide: Callable[[], Tensor | None]
    ) -> None:
        """Starts an empty layer, or checks that a used one fits these keys."""
        if self.cumulative_length and geometry != self.geometry:
            assert self.geometry is not None
            held, given = ("batch size {}, {} heads of {} on {}".format(*each) for each in (self.geometry, geometry))
            raise ValueError(
                f"The cache holds keys of {held}, but this call has {given}: it belongs to another model or batch."
            )
        self.dtype = dtype
        if self.cumulative_length:
            return
        self.reset()
        self.codec = self.codec or default_codec(dtype)
        self.geometry, self.device = geometry, geometry[3]
        channels = wide() if self.codec.quantized else None
        self.wide = None if channels is None else channels.to(self.device)
        size, extra = self.codec.row_size(geometry[2]), 0 if channels is None else 2 * channels.shape[1]
        self.key_rows, self.value_rows = (
            torch.empty(*geometry[:2], 0, each, dtype=self.codec.dtype, device=self.device)
            for each in (size + extra, size)
        )
        self.is_initialized = True

    def reserve(self, tokens: int) -> None:
        if self.end + tokens > self.capacity:
            self._move(self.end - self.start + tokens)

    def commit(self, tokens: int) -> None:
        self.end += tokens
        self.cumulative_length += tokens
        if self.is_sliding and not self.record_past:
            self._keep_window()

    def _room_for(self, tokens: int) -> int:
        return tokens + max(tokens // 4, min(_SPARE_TOKENS, self.sliding_window) if self.is_sliding else _SPARE_TOKENS)

    def _move(self, tokens: int) -> None:
        """Copies the held tokens to the front of new buffers that fit `tokens` and some more."""
        if self.key_rows.shape[:3] != self.value_rows.shape[:3]:
            raise ValueError("The cache's keys and values were set to different shapes.")
        capacity, held, moved = self._room_for(tokens), self.end - self.start, []
        with torch.inference_mode(False):  # The cache must stay writable after inference mode ends.
            for rows in (self.key_rows, self.value_rows):
                moved.append(rows.new_empty(*rows.shape[:2], capacity, rows.shape[3]))
                if held:
                    moved[-1][:, :, :held] = rows[:, :, self.start : self.end]
        self.key_rows, self.value_rows = moved
        self.start, self.end, self.capacity = 0, held, capacity

    def _keep_window(self) -> None:
        self.start = self.end - self.in_view
        if self.capacity > self._room_for(self.sliding_window + _SPARE_TOKENS):
            self._move(self.sliding_window)

    def write(self, keys: Tensor, values: Tensor) -> None:
        """Rounds [batch, heads, tokens, head_dim] states into reserved room."""
        assert self.codec is not None
        room = slice(self.end, self.end + keys.shape[2])
        self.key_rows[:, :, room] = self.codec.encode(keys.detach(), self.wide)
        self.value_rows[:, :, room] = self.codec.encode(values.detach())

    def append(self, keys: Tensor, values: Tensor) -> None:
        self.reserve(keys.shape[2])
        self.write(keys, values)
        self.commit(keys.shape[2])

    def read(self, first: int, end: int) -> tuple[Tensor, Tensor]:
        return self._decode(self.key_rows, first, end, self.wide), self._decode(self.value_rows, first, end, None)

    def _decode(self, rows: Tensor, first: int, end: int, wide: Tensor | None) -> Tensor:
        assert self.codec is not None and self.geometry is not None
        return self.codec.decode(rows[:, :, first:end], self.geometry[2], wide).to(self.dtype)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        if key_states.ndim != 4 or key_states.shape != value_states.shape:
            shapes = f"{tuple(key_states.shape)} and {tuple(value_states.shape)}"
            raise ValueError(f"Keys and values must both be [batch, heads, tokens, head_dim], not {shapes}.")
        batch, heads, _, head_dim = key_states.shape

        def wide() -> Tensor | None:
            # No weights are at hand here. The first token is the one that is the same however the text is chunked.
            return outlier_channels(key_states[:, :, :1].abs().sum((0, 2)), head_dim // 2 * 2)

        self.prepare((batch, heads, head_dim, key_states.device), key_states.dtype, wide)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.lazy_initialization(key_states, value_states)
        tokens = key_states.shape[2]
        self.reserve(tokens)
        self.write(key_states, value_states)
        first = self.end - self.in_view
        if torch.is_grad_enabled() and (key_states.requires_grad or value_states.requires_grad):
            keys, values = self.read(first, self.end)
            keys, values = torch.cat([keys, key_states], 2), torch.cat([values, value_states], 2)
        else:
            keys, values = self.read(first, self.end + tokens)
        self.commit(tokens)
        return keys, values

    @property
    def keys(self) -> Tensor | None:
        if self.geometry is None:
            return None
        decode = functools.partial(self._decode, self.key_rows, self.start, self.end, self.wide)
        batch, heads, head_dim, _ = self.geometry
        return LazyTensor.of(decode, (batch, heads, self.end - self.start, head_dim)) if self.lazy_keys else decode()

    @keys.setter
    def keys(self, states: Tensor | None) -> None:
        self._assign("key_rows", states)

    @property
    def values(self) -> Tensor | None:
        return None if self.geometry is None else self._decode(self.value_rows, self.start, self.end, None)

    @values.setter
    def values(self, states: Tensor | None) -> None:
        self._assign("value_rows", states)

    def _assign(self, buffer: str, states: Tensor | None) -> None:
        """Keys and values are assigned one after the other, so their shapes may differ until the next write."""
        if states is None:
            return self.reset()
        if self.geometry is None:
            self.lazy_initialization(states, states)
        assert self.codec is not None and self.geometry is not None
        if states.ndim != 4 or (states.shape[1], states.shape[3], states.device) != self.geometry[1:]:
            raise ValueError(f"States of shape {tuple(states.shape)} on {states.device} do not fit this cache.")
        rows = self.codec.encode(states.detach(), self.wide if buffer == "key_rows" else None)
        if self.capacity:
            held = slice(self.start, self.end)
            self.key_rows, self.value_rows = self.key_rows[:, :, held], self.value_rows[:, :, held]
        setattr(self, buffer, rows)
        self.geometry = (len(states), *self.geometry[1:])
        self.cumulative_length += states.shape[2] - (self.end - self.start)
        self.start, self.end, self.capacity = 0, states.shape[2], 0

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.in_view + query_length, self.cumulative_length - self.in_view

    def get_max_length(self) -> int:
        return self.sliding_window if self.is_sliding else -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes the number of tokens to remove as a negative number, not {tokens_to_remove}.")
        if self.holds_image:
            return
        count, held = min(-int(tokens_to_remove), self.cumulative_length), self.end - self.start
        if self.is_sliding and held - count < min(self.cumulative_length - count, self.sliding_window - 1):
            raise RuntimeError(
                "A sliding layer no longer holds the tokens to go back to: call activate_past_recording() first."
            )
        self.end -= count
        self.cumulative_length -= count
        if self.is_sliding:
            self._keep_window()

    def batch_select_indices(self, indices: Any) -> None:
        if self.geometry is None:
            return
        chosen = torch.arange(self.geometry[0], device=self.device)[indices].view(-1)
        with torch.inference_mode(False):
            self.key_rows, self.value_rows = (
                self.key_rows.index_select(0, chosen),
                self.value_rows.index_select(0, chosen),
            )
        self.geometry = (len(chosen), *self.geometry[1:])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx.to(self.key_rows.device))

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.geometry is not None:
            self.batch_select_indices(torch.arange(self.geometry[0]).repeat_interleave(repeats))
