"""`resize_token_embeddings` on packed embeddings."""

from functools import partial
from typing import Any

import torch
from torch import nn

from .. import backends
from ..formats import PANEL, BlockFormat, KQuantFormat
from ..formats.matrix import PackedMatrix
from ..nn.convert import install, match_class
from ..nn.slots import Slot
from ..nn.weight import PackedWeight
from ..quantize.selection import EMBEDDING_GETTERS, ask


def _with_old_rows(old: PackedMatrix, values: torch.Tensor) -> PackedMatrix:
    """Packs `values`, whose first rows are those of `old`. Those keep their codes, which rounding could change."""
    format, cols, kept = old.format, old.cols, min(old.rows, len(values))
    whole, partial = divmod(kept, PANEL)
    panels = format.panels(old.packed(), cols)
    parts = [panels[:whole]]
    if len(rest := values[whole * PANEL :].float()):
        stored = rest / old.scales["input_scale"] if format.scales_inputs else old.arranged(rest)
        parts.append(format.panels(backends.quantize(format, stored), cols))
    if partial and isinstance(format, BlockFormat | KQuantFormat):
        before: Any = format.unpack(panels[whole : whole + 1])
        pairs = zip(before, format.unpack(parts[1][:1]), strict=True)
        mixed = [torch.cat([a[:partial], b[partial:]]) for a, b in pairs if a is not None and b is not None]
        parts[1][:1] = format.pack(type(before)(*mixed))
    return PackedMatrix(format, cols, format.from_panels(torch.cat(parts), len(values), cols), old.scales)


def resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Lets transformers resize float32 copies of the weights, which lose nothing, and packs the results again."""
    getters = [partial(ask, model, name) for name in (*EMBEDDING_GETTERS, "get_output_embeddings")]
    weights = [None if (module := get()) is None else Slot(module).packed for get in getters]
    floats = {id(each): nn.Parameter(each.float().clone(), False) for each in weights if each is not None}
    for get, weight in zip(getters, weights, strict=True):
        if weight is not None:
            get().weight = floats[id(weight)]
            match_class(get())
    try:
        return type(model).resize_token_embeddings(model, *args, **kwargs)
    finally:
        for get, weight in zip(getters, weights, strict=True):
            if weight is not None and Slot(module := get()).packed is None:
                holders = [each for each in model.modules() if each._parameters.get("weight") is module.weight]
                matrix = _with_old_rows(weight.matrix, module.weight.detach())
                install(map(Slot, holders), PackedWeight.of(matrix, weight.dtype))
                for holder in holders:
                    holder.to(weight.dtype).requires_grad_(False)
