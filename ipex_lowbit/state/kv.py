"""One sequence's keys and values for one attention sublayer, in buffers that are written in place."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .codecs import Codec

_SPARE_TOKENS = 64


class KVState:
    """Holds every token, and grows by a quarter when it is full.

    The buffers are [heads, capacity, row], and token t lies in row (t - origin) % capacity. A step reserves room, a
    back end writes the tokens from `length` on, and only a step that has finished adds them to `length`.
    """

    window: int | None = None

    def __init__(self, codec: Codec, heads: int, head_dim: int, device: torch.device, outliers: Tensor | None) -> None:
        self.codec, self.heads, self.head_dim, self.device, self.outliers = codec, heads, head_dim, device, outliers
        self.length = self.origin = self.capacity = 0
        self.native: Any = None  # What the native core has been told of these buffers.
        self.buffers: tuple[Tensor, ...] = ()  # The keys' rows and the values' rows, once there is room for any.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"native": None}

    def __copy__(self) -> "KVState":
        """Shares the buffers. It is quicker than the default, and mllama's forward causes one for each layer."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    @property
    def oldest(self) -> int:
        """The first token that is still held."""
        return self.origin

    @property
    def in_view(self) -> int:
        """How many of the held tokens a new one can attend to."""
        return self.length - self.origin

    @property
    def room(self) -> int:
        return self.capacity - (self.length - self.oldest)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.buffers)

    @property
    def token_bytes(self) -> int:
        return self.heads * sum(self._row_sizes()) * self.codec.dtype.itemsize

    def reserve(self, tokens: int) -> None:
        # The first test is the quick one: no ring is full before it has come round.
        if self.length + tokens - self.origin >= self.capacity and (tokens > self.room or not self.buffers):
            self._move(self.length - self.oldest + tokens)

    def trim(self) -> None:
        """Gives back the room that only a long step needed."""

    def keep_past(self, wanted: bool) -> None:
        """Chooses whether tokens that have left the view stay held, so that `crop` can go back to them."""

    def can_crop(self, tokens: int) -> bool:
        return tokens <= self.length - self.origin

    def crop(self, tokens: int) -> None:
        self.length -= tokens

    def _capacity_for(self, tokens: int) -> int:
        return tokens + max(tokens // 4, _SPARE_TOKENS)

    def _row_sizes(self) -> tuple[int, int]:
        size = self.codec.row_size(self.head_dim)
        return size + (0 if self.outliers is None else 2 * self.outliers.shape[1]), size

    def _allocate(self, capacity: int) -> tuple[Tensor, ...]:
        dtype, shape = self.codec.dtype, (self.heads, capacity)
        # The state must stay writable after inference mode ends.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            return tuple(torch.empty(*shape, size, dtype=dtype, device=self.device) for size in self._row_sizes())

    def _move(self, tokens: int) -> None:
        """Copies the held tokens to the front of new buffers that fit `tokens` and some more."""
        buffers, oldest = self._allocate(self._capacity_for(tokens)), self.oldest
        if self.length > oldest:
            for buffer, rows in zip(buffers, self.rows(oldest, self.length), strict=True):
                buffer[:, : self.length - oldest] = rows
        self.take_over(buffers, oldest)

    def take_over(self, buffers: tuple[Tensor, ...], oldest: int) -> None:
        """Goes on in `buffers`, which hold the tokens from `oldest` on in their first rows."""
        self.buffers, self.origin, self.capacity, self.native = buffers, oldest, buffers[0].shape[1], None

    def fill(self, parts: Sequence[Sequence[Tensor]], length: int, room: int) -> None:
        """Makes an empty state that of `length` tokens. `parts` are the `rows` of one run of them after another."""
        oldest = 0 if self.window is None else max(0, length - (self.window - 1))
        buffers, start = self._allocate(self._capacity_for(length - oldest + room)), 0
        for part in parts:
            first, end = max(start, oldest), min(start + part[0].shape[1], length)
            for buffer, rows in zip(buffers, part, strict=True) if first < end else ():
                buffer[:, first - oldest : end - oldest] = rows[:, first - start : end - start]
            start += part[0].shape[1]
        self.length = length
        self.take_over(buffers, oldest)

    def has_rows_from(self, first: int) -> bool:
        """Whether no later token has taken those tokens' rows, even if they have left the view."""
        return first >= max(self.origin, self.length - self.capacity)

    def row_of(self, token: int) -> int:
        return (token - self.origin) % self.capacity if self.capacity else 0

    def runs(self, first: int, end: int) -> list[slice]:
        """The rows of those tokens: one run, or two where they pass the end of the ring."""
        start = self.row_of(first)
        stop = start + end - first
        return [slice(start, stop)] if stop <= self.capacity else [slice(start, None), slice(stop - self.capacity)]

    def rows(self, first: int, end: int) -> list[Tensor]:
        """The encoded keys and values of those tokens. They are views if they lie in one run."""
        runs = self.runs(first, end)
        parts = [[buffer[:, run] for run in runs] for buffer in self.buffers or self._allocate(0)]
        return [each[0] if len(runs) == 1 else torch.cat(each, 1) for each in parts]

    def write_rows(self, keys: Tensor, values: Tensor) -> None:
        """Puts encoded [heads, tokens, row] keys and values into the reserved room."""
        runs = self.runs(self.length, self.length + keys.shape[1])
        for buffer, rows in zip(self.buffers, (keys, values), strict=True):
            targets = [buffer[:, run] for run in runs]
            for target, part in zip(targets, rows.split([each.shape[1] for each in targets], 1), strict=True):
                target.copy_(part)

    def write(self, keys: Tensor, values: Tensor) -> None:
        """Rounds [heads, tokens, head_dim] keys and values into the reserved room."""
        self.write_rows(self.codec.encode(keys.detach(), self.outliers), self.codec.encode(values.detach()))

    def read(self, first: int, end: int) -> tuple[Tensor, Tensor]:
        keys, values = self.rows(first, end)
        return self.codec.decode(keys, self.head_dim, self.outliers), self.codec.decode(values, self.head_dim)

    def clone(self) -> "KVState":
        twin = copy.copy(self)
        twin._move(self.length - self.oldest)
        return twin

    def share(self, length: int) -> "KVState":
        """The first `length` tokens of a state that is never cropped, in its memory. The twin moves before it grows."""
        twin = copy.copy(self)
        twin.take_over(tuple(each[:, : length - self.origin] for each in self.buffers), self.origin)
        twin.length = length
        return twin


class SlidingWindowState(KVState):
    """A ring, in which each new token takes the row of one that has left the window."""

    window: int

    def __init__(
        self, window: int, codec: Codec, heads: int, head_dim: int, device: torch.device, outliers: Tensor | None
    ) -> None:
        super().__init__(codec, heads, head_dim, device, outliers)
        self.window, self._keeps_past = window, False
        self._dropped = 0  # No token before this one is held, whether or not the past is kept.

    @property
    def oldest(self) -> int:
        return max(self.origin, self._dropped, 0 if self._keeps_past else self.length - (self.window - 1))

    @property
    def in_view(self) -> int:
        return min(self.length - self.origin, self.window - 1)

    def keep_past(self, wanted: bool) -> None:
        self._dropped, self._keeps_past = self.oldest, wanted

    def can_crop(self, tokens: int) -> bool:
        return max(0, self.length - tokens - (self.window - 1)) >= self.oldest

    def crop(self, tokens: int) -> None:
        self.length -= tokens
        self._dropped = self.length - self.in_view

    def trim(self) -> None:
        held = self.length - self.oldest
        if self.capacity > self._capacity_for(max(held, self.window) + _SPARE_TOKENS):
            self._move(held + 1)

    def _capacity_for(self, tokens: int) -> int:
        # A full window needs spare rows only for a few draft tokens.
        spare = min(_SPARE_TOKENS, self.window)
        if self._keeps_past:
            return tokens + max(tokens // 4, spare)
        return min(super()._capacity_for(tokens), max(tokens, self.window) + spare)


def new_state(
    codec: Codec, heads: int, head_dim: int, device: torch.device, outliers: Tensor | None, window: int | None
) -> KVState:
    layout = (codec, heads, head_dim, device, outliers)
    return KVState(*layout) if window is None else SlidingWindowState(window, *layout)
