"""Turns the arguments of a layer's stock forward, which are one padded rectangle, into a ragged step and back."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.step import Segment, SharedSegments, Step
from ..errors import Unsupported
from ..kv.layer import KVLayer
from ..kv.recurrent import RecurrentView
from ..spec import Attention
from ..state import KVState
from .masks import ImplicitMask, PaddingMask
from .signature import IMAGE_NAMES

Rotary = tuple[Tensor, Tensor]  # RoPE's cos and sin, as [batch or 1, tokens, rotary_dim].


def _checked_mask(mask: Any, op: Attention, x: Tensor, keys: int) -> Tensor | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.ndim != 4 or not (mask.dtype == torch.bool or mask.is_floating_point()):
        raise Unsupported("the attention mask is not a 4-D tensor of bools or floats")
    batch, heads, tokens, columns = mask.shape
    if batch not in (1, len(x)) or heads not in (1, op.heads) or tokens not in (1, x.shape[1]) or columns != keys:
        raise Unsupported("the attention mask does not match the queries and keys")
    return mask


def _row(tensor: Tensor, row: int) -> Tensor:
    """A first axis of 1 serves every row."""
    return tensor[row if len(tensor) > 1 else 0]


class _Rows(NamedTuple):
    """What the layers under one implicit mask have in common. It holds the tensors whose ids are in its key."""

    segments: SharedSegments
    skipped: list[int]
    computed: Tensor | None
    inputs: tuple[Any, ...]


class LayerCall:
    """One call of a layer. Describing it checks every shape, and writes nothing to the cache."""

    def __init__(self, x: Tensor, views: list[KVLayer], implicit: ImplicitMask | None) -> None:
        """`views` has the cache layer of each attention sublayer, or is empty."""
        self.x, self.views, self.implicit = x, views, implicit
        self.batch, self.tokens, _ = x.shape
        self.segments: list[Segment] = []  # One for each row, unless the one row is ragged.
        self.skipped: list[int] = []  # For each row, the leading padding that is not computed, if there is any.
        self.computed: Tensor | None = None  # The places in the rectangle of the step's tokens, unless those are all.
        self.source: Tensor | None = None
        self.repeats: set[int] = set()  # The rows whose source is that of the row before, as a text's beams have it.
        self.row_scale: Tensor | None = None
        self.layer_inputs: Tensor | None = None
        self.borrowed: list[KVState] = []
        self.recurrent_views: list[RecurrentView] = []
        self.own_views = [view for view in views if not view.holds_image]
        for kind in (self.own_views, [view for view in views if view.holds_image]) if len(views) > 1 else ():
            if len({(view.cumulative_length, view.in_view, *view.unstored) for view in kind}) > 1:
                raise Unsupported("its attentions have different pasts")

    def make_segments(self, rotary: Rotary | None) -> None:
        """Gives each row a segment of all its columns."""
        rotaries = () if rotary is None else (rotary,)
        stride = self.tokens if rotary is not None and rotary[0].shape[0] > 1 else 0
        self.segments = [Segment(self.tokens, (), rotaries, row * stride) for row in range(self.batch)]

    def make_ragged_segments(self, rotary: Rotary | None, boundaries: Any) -> None:
        """Cuts the one row into the sequences that start at `boundaries`."""
        ends = boundaries.tolist() if isinstance(boundaries, Tensor) and boundaries.ndim == 1 else []
        if ends[:1] != [0] or ends[-1] != self.tokens or ends != sorted(ends) or boundaries.is_floating_point():
            raise Unsupported("cu_seqlens does not match the hidden states")
        rotaries = () if rotary is None else (rotary,)
        self.segments = [Segment(end - start, (), rotaries, start) for start, end in pairwise(ends) if end > start]

    def share_segments(self, rotary: Rotary | None, bias: Tensor | None, op: Attention) -> None:
        """Gives each row a segment that follows the implicit mask. Later layers with the same past reuse them."""
        implicit, view = self.implicit, self.own_views[0] if self.own_views else None
        assert implicit is not None
        past = () if view is None else (view.cumulative_length, *view.unstored)
        key = id(rotary), id(bias), self.batch, self.tokens, self.x.device, past
        if (rows := implicit.segments.get(key)) is None:
            self.make_segments(rotary)
            self._skip_padding(implicit.padding, implicit.ends, view)
            if (bias := _checked_mask(bias, op, self.x, self.tokens)) is not None:
                self._add_bias(bias)
            rows = _Rows(SharedSegments(self.segments), self.skipped, self.computed, (rotary, bias))
            if implicit.no_hook_runs:
                implicit.segments[key] = rows
        self.segments, self.skipped, self.computed, _ = rows

    def _add_bias(self, bias: Tensor) -> None:
        for row, segment in enumerate(self.segments):
            own = _row(bias, row)[:, : segment.tokens, : segment.tokens]
            segment.mask = own if segment.visible is None else own.masked_fill(~segment.visible, -torch.inf)

    def set_mask(self, mask: Any, bias: Any, op: Attention) -> int:
        """Takes self attention's explicit mask and bias, if it has any. Returns the number of keys."""
        view = self.own_views[0] if self.own_views else None
        keys = self.tokens + (self.borrowed[0].length if self.borrowed else 0 if view is None else view.in_view)
        mask, bias = (_checked_mask(each, op, self.x, keys) for each in (mask, bias))
        if bias is not None:
            mask = bias if mask is None else bias + mask
        for row, segment in enumerate(self.segments) if mask is not None else ():
            assert mask is not None
            unstored = 0 if view is None else view.in_view - view.states[row].in_view
            segment.mask = _row(mask, row)[..., unstored:]
        return keys

    def hide_from_recurrence(self, mask: Any) -> None:
        """Takes the [batch, tokens] mask of a recurrent layer, whose states count from this call's first token."""
        if mask is None:
            return
        if not isinstance(mask, Tensor) or mask.shape != (self.batch, self.tokens):
            raise Unsupported("the mask of a recurrent layer is not one number for each token")
        for segment, visible in zip(self.segments, mask.to(self.x.device, torch.bool), strict=True):
            segment.visible = visible

    def _skip_padding(self, padding: PaddingMask, ends: list[int] | None, view: KVLayer | None) -> None:
        """Leaves out each row's leading padding, or what follows its end. Hides the rest of what the mask hides."""
        if padding.visible is None:
            return
        if padding.visible.shape != (self.batch, self.tokens + (0 if view is None else view.cumulative_length)):
            raise Unsupported("the attention mask does not match the queries and keys")
        device, starts = self.x.device, [0] * self.batch
        if ends is None:
            starts = padding.leading if view is None else view.skippable(padding.leading, self.tokens)
            self.skipped = starts if any(starts) else []
        spans = [range(*each) for each in zip(starts, ends or [self.tokens] * self.batch, strict=True)]
        for row, (segment, span) in enumerate(zip(self.segments, spans, strict=True)):
            segment.tokens, segment.rotary_row = len(span), segment.rotary_row + span.start
            if ends is None:
                segment.visible = padding.stored_visible(row, span.start + (view.unstored[row] if view else 0), device)
            else:
                segment.visible = padding.visible_before(row, span.stop, device)
        if any(len(span) < self.tokens for span in spans):
            places = [
                torch.arange(span.start, span.stop, device="cpu") + row * self.tokens for row, span in enumerate(spans)
            ]
            self.computed = torch.cat(places).to(device)

    def set_cross_inputs(
        self, arguments: dict[str, Any], names: tuple[str, str], op: Attention, is_cached: bool
    ) -> None:
        """With `is_cached`, the cache has the source's keys and values already."""
        source, mask = None if is_cached else arguments.get(names[0]), arguments.get(names[1])
        views, new_keys = [view for view in self.views if view.holds_image], 0
        if source is not None:
            width: Any = op.qkv[1].in_features
            if source.shape[-1] != width or not source.numel() or source.numel() // width % self.batch:
                raise Unsupported(f"{names[0]} does not match the batch")
            if names is not IMAGE_NAMES and (source.ndim != 3 or len(source) != self.batch):
                raise Unsupported(f"{names[0]} does not match the batch")
            self.source = source.reshape(-1, width)
            new_keys = len(self.source) // self.batch
            if names is IMAGE_NAMES and mask is not None and mask.shape[-1] == new_keys:
                for view in views:
                    view.forget_tokens()  # A later turn brings the earlier images again.
            if views and self.batch > 1 and not views[0].cumulative_length:
                self._drop_repeats(self.source.reshape(self.batch, -1, width))
        keys = new_keys + (views[0].in_view if views else 0)
        if not keys:
            raise Unsupported("there are no keys to attend to")
        mask = _checked_mask(mask, op, self.x, keys)
        for row, segment in enumerate(self.segments):
            segment.source_tokens = 0 if row in self.repeats else new_keys
            segment.cross_mask = None if mask is None else _row(mask, row)
        if (row_scale := arguments.get("full_text_row_masked_out_mask")) is not None:
            if row_scale.shape != (self.batch, 1, self.tokens, 1):
                raise Unsupported("full_text_row_masked_out_mask does not match the text")
            self.row_scale = row_scale.reshape(-1)

    def _drop_repeats(self, sources: Tensor) -> None:
        self.repeats = {row for row in range(1, self.batch) if torch.equal(sources[row], sources[row - 1])}
        if self.repeats:
            self.source = sources[[row for row in range(self.batch) if row not in self.repeats]].flatten(0, 1)

    def set_layer_inputs(self, inputs: Any, width: int) -> None:
        if not isinstance(inputs, Tensor) or inputs.shape != (self.batch, self.tokens, width):
            raise Unsupported("per_layer_input does not match the hidden states")
        self.layer_inputs = inputs.flatten(0, 1)

    def step(self) -> Step | None:
        """Reserves room in the cache. There is no step if all of the call is padding."""
        for number, view in enumerate(self.views):
            for row, (segment, state) in enumerate(zip(self.segments, view.states, strict=True)):
                if row in self.repeats and view.holds_image:  # It reads what an earlier row writes in this step.
                    state = self.segments[row - 1].states[number].share(self.segments[0].source_tokens)
                segment.states = (*segment.states[:number], state)
                state.reserve(segment.source_tokens if view.holds_image else segment.tokens)
        for segment, state in zip(self.segments, self.borrowed, strict=False):
            segment.states = (state,)
        for recurrent_view in self.recurrent_views:
            for segment, recurrent_state in zip(self.segments, recurrent_view.states, strict=True):
                segment.recurrent_states += (recurrent_state,)
                recurrent_state.reserve(self.tokens)
        if self.computed is None:
            return Step(
                self.segments, self.x, source=self.source, mlp_row_scale=self.row_scale, layer_inputs=self.layer_inputs
            )
        real = [segment for segment in self.segments if segment.tokens]
        x = self.x.flatten(0, 1).index_select(0, self.computed)
        return Step(self.segments if len(real) == self.batch else real, x) if real else None

    def finish(self, result: Tensor | None) -> Tensor:
        """Commits the cache, and returns the layer's output. Padding that was skipped keeps its input."""
        for number, view in enumerate(self.views):
            if view.holds_image:
                view.commit(self.segments[0].source_tokens)
                for row in self.repeats:
                    view.states[row] = self.segments[row].states[number]
            else:
                view.commit(self.tokens, self.skipped)
        for recurrent_view in self.recurrent_views:
            for state in recurrent_view.states:
                state.length += self.tokens
            recurrent_view.give_back(self.tokens, self.x.dtype)
        if result is None:
            return self.x.clone()
        if self.computed is None:
            return result
        implicit = self.implicit
        assert implicit is not None
        is_ours = implicit.no_hook_runs and implicit.last_output is self.x
        y = implicit.last_output = self.x if is_ours else self.x.clone(memory_format=torch.contiguous_format)
        y.flatten(0, 1).index_copy_(0, self.computed, result)
        return y
