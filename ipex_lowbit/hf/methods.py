"""The methods that an optimized model has in place of its class's. They sit on the instance: no class changes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from ..backends.xpu import require_device
from ..fusion.guards import ENGINE_SLOT
from ..nn.bound import Bound, bound_function
from ..nn.shards import ranks_of
from ..quantize.config import LowBitConfig
from ..transformers_internals import stock_preparation_for
from .generation import decode, generate, generate_batch
from .generation.in_step import RANKS
from .resizing import resize_token_embeddings
from .saving import save


def _to(model: Any, *args: Any, **kwargs: Any) -> nn.Module:
    for argument in (*args, kwargs.get("device")):
        require_device(argument)
    return type(model).to(model, *args, **kwargs)


def _xpu(model: nn.Module, device: Any = None) -> nn.Module:
    require_device("xpu")
    return nn.Module.xpu(model, device)


def _apply(model: nn.Module, convert: Any, recurse: bool = True) -> nn.Module:
    """Every move and cast comes through here. The engine's plan would keep the old tensors alive."""
    if slot := vars(model).get(ENGINE_SLOT):
        slot.plan = None
    return type(model)._apply(model, convert, recurse)


def _cast(dtype: torch.dtype, model: nn.Module) -> nn.Module:
    """transformers refuses `half` and `float` on any quantized model. A cast does packed bytes no harm."""
    return model.to(dtype)


def _memory_footprint(model: nn.Module, return_buffers: bool = True) -> int:
    """Counts the bytes that are held. transformers would count a packed weight as the floats that it reads as."""
    return sum(each.nbytes for each in (*model.parameters(), *(model.buffers() if return_buffers else ())))


def _methods(model: nn.Module) -> dict[str, Callable[..., Any]]:
    methods: dict[str, Callable[..., Any]] = {"save_low_bit": save, "to": _to, "xpu": _xpu}
    if isinstance(model, PreTrainedModel):
        methods |= {
            "save_pretrained": save,
            "half": partial(_cast, torch.float16),
            "float": partial(_cast, torch.float32),
            "resize_token_embeddings": resize_token_embeddings,
            "get_memory_footprint": _memory_footprint,
        }
    if isinstance(model, GenerationMixin):
        methods |= {"generate": generate, "generate_batch": generate_batch, "_apply": _apply}
        methods |= stock_preparation_for(decode)
    return methods


def _attach(module: nn.Module, methods: dict[str, Callable[..., Any]]) -> None:
    for name, method in methods.items():
        if name not in vars(module) or bound_function(module, name):
            vars(module)[name] = Bound(method, module)


def attach(model: nn.Module, config: LowBitConfig) -> None:
    _attach(model, _methods(model))
    if ranks := ranks_of(model):
        vars(model)[RANKS] = ranks
    # Other libraries save the transformers models that they wrap, and users save a tower or a base model alone.
    savers: dict[str, Callable[..., Any]] = dict.fromkeys(
        ("save_low_bit", "save_pretrained"), partial(save, config=config)
    )
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part is not model and "low_bit_config" not in vars(part):
            _attach(part, savers | {"get_memory_footprint": _memory_footprint})


def detach(module: nn.Module) -> None:
    for name in _methods(module):
        if bound_function(module, name):
            del vars(module)[name]
