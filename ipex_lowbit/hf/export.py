"""`dequantize`: the way back to a stock model."""

import copy
from typing import TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from .. import transformers_internals as internals
from ..fusion.install import unfuse
from ..nn.casts import protect_rope
from ..nn.convert import match_class
from ..nn.host import keep_on_host
from ..nn.patches import set_patch_matmuls
from ..nn.pooling import set_pooling
from ..nn.shards import refuse_if_sharded
from ..nn.slots import Slot
from ..nn.weight import PackedWeight
from ..quantize.rounding_twice import remember_rounded
from ..quantize.selection import token_embeddings
from . import methods

Model = TypeVar("Model", bound=nn.Module)


def dequantize(model: Model) -> Model:
    """A stock float32 copy of the model that holds the rounded weights. The model itself is left alone."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"dequantize takes a torch.nn.Module, not {type(model).__name__}.")
    refuse_if_sharded(model, "dequantize")
    return make_stock(copy.deepcopy(model), torch.float32)


def make_stock(model: Model, dtype: torch.dtype) -> Model:
    for embedding in token_embeddings(model):
        keep_on_host(embedding, False)
    unfuse(model)
    set_patch_matmuls(model, False)
    set_pooling(model, False)
    floats: dict[tuple[int, bool], nn.Parameter] = {}  # One for each weight, however many modules share it.
    weights = [
        (module, table, name, weight)
        for module in model.modules()
        for table in (module._parameters, module._buffers)
        for name, weight in table.items()
        if type(weight) is PackedWeight
    ]
    for module, table, name, weight in weights:
        if (key := (id(weight.matrix.tie), weight.transposed)) not in floats:
            floats[key] = nn.Parameter(weight.to(dtype).clone(), requires_grad=False)
        table[name] = floats[key]
        slot = Slot(module, name)
        remember_rounded(slot, weight.matrix.format, slot.oriented(floats[key]))
    for part in model.modules():
        match_class(part)
        methods.detach(part)
        vars(part).pop("low_bit_config", None)
        if isinstance(part, PreTrainedModel):
            internals.unmark_quantized(part)
            part.config.dtype = dtype
    nn.Module.to(model, dtype).requires_grad_(False)  # accelerate's wrapper of `to` would cast the original.
    protect_rope(model, False)
    return model
