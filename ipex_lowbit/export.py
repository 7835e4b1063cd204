"""`dequantize`: the way back to a stock model."""

import copy
from typing import TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from .hf import internals, methods
from .nn.casts import protect_rope
from .nn.convert import uninstall
from .nn.fused import unfuse
from .nn.host import keep_on_host
from .nn.packed import packed_modules
from .nn.patches import set_patch_matmuls
from .selection import token_embeddings

Model = TypeVar("Model", bound=nn.Module)


def dequantize(model: Model) -> Model:
    """A stock float32 copy of the model that holds the rounded weights. The model itself is left alone."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"dequantize takes a torch.nn.Module, not {type(model).__name__}.")
    return make_stock(copy.deepcopy(model), torch.float32)


def make_stock(model: Model, dtype: torch.dtype) -> Model:
    for embedding in token_embeddings(model):
        keep_on_host(embedding, False)
    unfuse(model)
    set_patch_matmuls(model, False)
    floats: dict[nn.Module, tuple[torch.Tensor, nn.Parameter]] = {}
    for _, module in list(packed_modules(model)):
        packed, first = module.packed(), module.tied_with[0]
        if first not in floats or not torch.equal(floats[first][0], packed):
            matrix = module.dequantized().to(dtype)
            floats[first] = (
                packed,
                nn.Parameter((matrix.T if module.stock_class is internals.Conv1D else matrix).contiguous()),
            )
        uninstall(module, floats[first][1])
    for part in model.modules():
        if vars(part).pop("low_bit_config", None):
            methods.detach(part)
            if isinstance(part, PreTrainedModel):
                internals.unmark_quantized(part)
                part.config.dtype = dtype
    model.to(dtype).requires_grad_(False)
    protect_rope(model, False)
    return model
