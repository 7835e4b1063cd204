"""Turns stock modules into packed ones and back, in place, so that hooks and references to them stay good."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import Format
from ..hf.internals import Conv1D
from .embedding import LowBitEmbedding
from .linear import LowBitLinear
from .packed import PackedModule

W8A8_BUFFERS = ("input_scale", "static_scale")


def has_matrix(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Embedding | Conv1D)


def obstacle(module: Any) -> str | None:
    """Why a module that `has_matrix` cannot be packed, if it cannot."""
    if isinstance(module, PackedModule):
        return None
    kind = type(module)
    scale = getattr(module, "scalar_embed_scale", getattr(module, "embed_scale", None))
    scaled = kind.__name__.endswith("ScaledWordEmbedding") and isinstance(scale, int | float)
    if kind not in (nn.Linear, nn.Embedding, Conv1D) and not (scaled and kind.__module__.startswith("transformers.")):
        return f"{kind.__name__} is not a plain Linear or Embedding"
    if module._parameters.get("weight") is None or getattr(module, "max_norm", None) is not None:
        return "its weight is computed or renormalised on the fly"
    if "forward" in vars(module) and "_old_forward" not in vars(module):
        return "its forward is replaced"
    return "it is empty" if 0 in matrix_shape(module) else None


def matrix_shape(module: Any) -> tuple[int, int]:
    if isinstance(module, nn.Embedding):
        return module.num_embeddings, module.embedding_dim
    return (module.out_features, module.in_features) if isinstance(module, nn.Linear) else (module.nf, module.nx)


def as_matrix(module: nn.Module, weight: Tensor) -> Tensor:
    """A stock module's weight as [outputs, inputs]; GPT-2's Conv1D holds it the other way round."""
    return weight.detach().T if isinstance(module, Conv1D) else weight.detach()


def _become(module: Any, kind: type[nn.Module]) -> None:
    module.__class__ = kind
    if "_old_forward" in vars(module):  # accelerate's hook holds the forward of the old class.
        module._old_forward = kind.forward.__get__(module)


def install(modules: Sequence[Any], format: Format, packed: Tensor, dtype: torch.dtype) -> None:
    """Makes stock modules that share a weight into packed ones that share `packed`. Embeddings will give `dtype`."""
    weight, group = nn.Parameter(packed, requires_grad=False), list(modules)
    for module in modules:
        rows, cols = matrix_shape(module)
        module.weight, module.format_name, module.stock_class, module.tied_with = (
            weight,
            format.name,
            type(module),
            group,
        )
        if isinstance(module, nn.Embedding):
            vars(module)["dtype"] = dtype
            _become(module, LowBitEmbedding)
            continue
        module.out_features, module.in_features = rows, cols
        if format.name == "w8a8":
            module.register_buffer("input_scale", torch.ones(cols, dtype=torch.float32, device=packed.device))
            module.register_buffer("static_scale", torch.zeros(1, dtype=torch.float32, device=packed.device))
        _become(module, LowBitLinear)


def uninstall(module: PackedModule, weight: nn.Parameter) -> None:
    """Makes a packed module a stock one again, around a weight that has the stock module's shape."""
    _become(module, module.stock_class)
    module.weight = weight
    for name in W8A8_BUFFERS:
        module._buffers.pop(name, None)
    for name in ("format_name", "stock_class", "tied_with", "dtype"):
        vars(module).pop(name, None)
