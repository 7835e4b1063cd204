"""Causal, sliding and padding masks that are never built as matrices.

A model hands a 4-D mask to its layers as it is. So a hook gives it an empty one, which carries the padding, and the
fused layers apply the rules themselves. A layer that falls back builds the real mask first.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .. import transformers_internals as internals

_SWAMPS_SCORES = -1e30  # Any score is lost in a sum with it, and yet the core does not take it for a hidden key.


class PaddingMask:
    """What a [batch, columns] attention mask hides, worked out once on the host."""

    def __init__(self, mask: Tensor | None, batch: int) -> None:
        self.leading = self.hidden_end = [0] * batch  # For each row, its first real column and its last hidden one + 1.
        self.first_hidden = [0] * batch
        self.visible = None if mask is None else mask.bool()
        if self.visible is not None and self.visible.shape[1]:
            on_host, columns = self.visible.cpu(), self.visible.shape[1]
            numbers = torch.arange(columns, device="cpu")
            self.leading = numbers.where(on_host, columns).amin(1).tolist()
            self.first_hidden = numbers.where(~on_host, columns).amin(1).tolist()
            self.hidden_end = (numbers + 1).where(~on_host, 0).amax(1).tolist()

    def visible_before(self, row: int, end: int, device: torch.device) -> Tensor | None:
        """A segment's `visible`, for the columns of a row before `end`."""
        return None if self.visible is None or self.first_hidden[row] >= end else self.visible[row, :end].to(device)

    def stored_visible(self, row: int, unstored: int, device: torch.device) -> Tensor | None:
        """A segment's `visible`, for a row whose first `unstored` columns are in no state."""
        if self.visible is None or self.hidden_end[row] <= unstored:
            return None
        return self.visible[row, unstored : self.hidden_end[row]].to(device)


class ImplicitMask:
    """The masks of one forward of a decoder or an encoder."""

    def __init__(
        self,
        config: Any,
        windows: dict[nn.Module, int | None],
        mask: Tensor | None,
        batch: int,
        causal: bool = True,
        ends: list[int] | None = None,
    ) -> None:
        """With `ends`, the columns of each row from its end on are skipped. Without, its leading padding is."""
        self.config, self.windows, self.given, self.causal, self.ends = config, windows, mask, causal, ends
        self.padding = PaddingMask(mask, batch)
        self.last_output: Tensor | None = None
        self.segments: dict[Any, Any] = {}  # What one layer's call has worked out for those that follow.
        self._built: dict[tuple[bool, int], Any] = {}

    @functools.cached_property
    def no_hook_runs(self) -> bool:
        """Whether no hook runs between the layers. A layer may then overwrite or reuse what an earlier one has made.

        This is asked only once the layers run: transformers adds its hooks for hidden states inside the forward.
        """
        return not any(layer._forward_hooks or layer._forward_pre_hooks for layer in self.windows)

    def placeholder(self) -> Tensor:
        empty: Any = torch.empty(0, 0, 0, 0, dtype=torch.bool, device="cpu")
        empty.implicit_mask = self
        return empty

    def build(self, layer: nn.Module, x: Tensor, cache: Any) -> Any:
        """The stock mask for a layer that has not yet written to the cache."""
        self.segments.clear()  # The stock forward may run code that changes what they point into.
        index = next(iter(cache_indices(layer)), list(self.windows).index(layer))
        sliding = self.windows[layer] is not None
        key = sliding, 0 if cache is None else int(cache.get_seq_length(index))
        if key not in self._built and self.causal:
            self._built[key] = internals.stock_mask(self.config, x, self.given, cache, index, sliding)
        elif key not in self._built:
            self._built[key] = internals.stock_bidirectional_mask(self.config, x, self.given, sliding)
        return self._built[key]


def with_even_blind_rows(mask: Any) -> Any:
    """In stock, a query whose additive mask hides every key attends to all alike. The native core gives it zeros.

    That is padding's output, which no described model reads. An unknown model may, as GIT does after a text prompt.
    """
    if not isinstance(mask, Tensor) or mask.dtype not in (torch.float32, torch.bfloat16) or not mask.numel():
        return mask
    blind = mask.amax(-1, keepdim=True) < _SWAMPS_SCORES
    return mask.masked_fill(blind, _SWAMPS_SCORES) if blind.any() else mask


def cache_indices(layer: nn.Module) -> list[int]:
    """The places in the cache that a layer's stock forward writes to."""
    indices = (getattr(part, "layer_idx", None) for part in layer.children())
    return [index for index in indices if index is not None]


def implicit_mask_of(mask: Any) -> ImplicitMask | None:
    return getattr(mask, "implicit_mask", None)
