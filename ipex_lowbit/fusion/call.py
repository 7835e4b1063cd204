"""Turns the arguments of a layer's stock forward, which are one padded rectangle, into a ragged step and back."""

from typing import Any

import torch
from torch import Tensor

from ..backends.step import Segment, SharedSegments, Step
from ..errors import Unsupported
from ..kv.layer import KVLayer
from ..spec import Attention
from .masks import ImplicitMask, PaddingMask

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


class LayerCall:
    """One call of a layer. Describing it checks every shape, and writes nothing to the cache."""

    def __init__(self, x: Tensor, views: list[KVLayer], implicit: ImplicitMask | None) -> None:
        """`views` has the cache layer of each attention sublayer, or is empty."""
        self.x, self.views, self.implicit = x, views, implicit
        self.batch, self.tokens, _ = x.shape
        self.segments: list[Segment] = []  # One for each row.
        self.skipped: list[int] = []  # For each row, the leading padding that is not computed, if there is any.
        self.source: Tensor | None = None
        self.row_scale: Tensor | None = None
        self.own_views = [view for view in views if not view.holds_image]
        for kind in (self.own_views, [view for view in views if view.holds_image]) if len(views) > 1 else ():
            if len({(view.cumulative_length, view.in_view, *view.unstored) for view in kind}) > 1:
                raise Unsupported("its attentions have different pasts")

    def make_segments(self, rotary: Rotary | None) -> None:
        """Gives each row a segment of all its columns."""
        rotaries = () if rotary is None else (rotary,)
        stride = self.tokens if rotary is not None and rotary[0].shape[0] > 1 else 0
        self.segments = [Segment(self.tokens, (), rotaries, row * stride) for row in range(self.batch)]

    def share_segments(self, rotary: Rotary | None) -> None:
        """Gives each row a segment that follows the implicit mask. Later layers with the same past reuse them."""
        implicit, view = self.implicit, self.own_views[0] if self.own_views else None
        assert implicit is not None
        past = () if view is None else (view.cumulative_length, *view.unstored)
        key = id(rotary), self.batch, self.tokens, self.x.device, past
        if (shared := implicit.segments.get(key)) is None:
            self.make_segments(rotary)
            self._skip_padding(implicit.padding, view)
            shared = SharedSegments(self.segments), self.skipped  # They hold `rotary`, so its id stays its own.
            if implicit.no_hook_runs:
                implicit.segments[key] = shared
        self.segments, self.skipped = shared

    def set_mask(self, mask: Any, op: Attention) -> int:
        """Takes self attention's explicit mask, if there is one. Returns the number of keys."""
        view = self.own_views[0] if self.own_views else None
        keys = self.tokens + (0 if view is None else view.in_view)
        if (mask := _checked_mask(mask, op, self.x, keys)) is not None:
            for row, segment in enumerate(self.segments):
                unstored = 0 if view is None else view.in_view - view.states[row].in_view
                segment.mask = _row(mask, row)[..., unstored:]
        return keys

    def _skip_padding(self, padding: PaddingMask, view: KVLayer | None) -> None:
        """Leaves out each row's leading padding, and hides the rest of what the mask hides."""
        if padding.visible is None:
            return
        if padding.visible.shape != (self.batch, self.tokens + (0 if view is None else view.cumulative_length)):
            raise Unsupported("the attention mask does not match the queries and keys")
        skipped = padding.leading if view is None else view.skippable(padding.leading, self.tokens)
        self.skipped = skipped if any(skipped) else []
        for row, (segment, skip) in enumerate(zip(self.segments, skipped, strict=True)):
            segment.tokens, segment.rotary_row = self.tokens - skip, segment.rotary_row + skip
            segment.visible = padding.stored_visible(
                row, skip + (0 if view is None else view.unstored[row]), self.x.device
            )

    def set_cross_inputs(self, arguments: dict[str, Any], op: Attention) -> None:
        mask, source = arguments.get("cross_attention_mask"), arguments.get("cross_attention_states")
        views, new_keys = [view for view in self.views if view.holds_image], 0
        if source is not None:
            width: Any = op.qkv[1].in_features
            if source.shape[-1] != width or not source.numel() or source.numel() // width % self.batch:
                raise Unsupported("cross_attention_states does not match the batch")
            self.source = source.reshape(-1, width)
            new_keys = len(self.source) // self.batch
            if mask is not None and mask.shape[-1] == new_keys:
                for view in views:
                    view.forget_tokens()  # A later turn brings the earlier images again.
        keys = new_keys + (views[0].in_view if views else 0)
        if not keys:
            raise Unsupported("there are no keys to attend to")
        mask = _checked_mask(mask, op, self.x, keys)
        for row, segment in enumerate(self.segments):
            segment.source_tokens, segment.cross_mask = new_keys, None if mask is None else _row(mask, row)
        if (row_scale := arguments.get("full_text_row_masked_out_mask")) is not None:
            if row_scale.shape != (self.batch, 1, self.tokens, 1):
                raise Unsupported("full_text_row_masked_out_mask does not match the text")
            self.row_scale = row_scale.reshape(-1)

    def step(self) -> Step | None:
        """Reserves room in the cache. There is no step if all of the call is padding."""
        for view in self.views:
            for segment, state in zip(self.segments, view.states, strict=True):
                segment.states = (state,) if view is self.views[0] else (*segment.states, state)
                state.reserve(segment.source_tokens if view.holds_image else segment.tokens)
        if not self.skipped:
            return Step(self.segments, self.x, source=self.source, mlp_row_scale=self.row_scale)
        real = [segment for segment in self.segments if segment.tokens]
        return Step(real, torch.cat([x[skip:] for x, skip in zip(self.x, self.skipped, strict=True)])) if real else None

    def finish(self, result: Tensor | None) -> Tensor:
        """Commits the cache, and returns the layer's output. Padding that was skipped keeps its input."""
        for view in self.views:
            if view.holds_image:
                view.commit(self.segments[0].source_tokens)
            else:
                view.commit(self.tokens, self.skipped)
        if result is None:
            return self.x.clone()
        if not self.skipped:
            return result
        implicit = self.implicit
        assert implicit is not None
        y = self.x if implicit.no_hook_runs and implicit.last_output is self.x else self.x.clone()
        for row, part in enumerate(result.split([segment.tokens for segment in self.segments])):
            y[row, self.skipped[row] :] = part
        implicit.last_output = y
        return y
