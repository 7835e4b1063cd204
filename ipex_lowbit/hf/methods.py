"""The methods that an optimized model has in place of its class's. They sit on the instance: no class changes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from ..backends.xpu import require_device
from .generation import generate, logits_processors
from .internals import PROCESSOR_FACTORY
from .saving import save


def _to(model: Any, *args: Any, **kwargs: Any) -> nn.Module:
    for argument in (*args, kwargs.get("device")):
        require_device(argument)
    return type(model).to(model, *args, **kwargs)


def _xpu(model: nn.Module, device: Any = None) -> nn.Module:
    require_device("xpu")
    return nn.Module.xpu(model, device)


def _cast(dtype: torch.dtype, model: nn.Module) -> nn.Module:
    """transformers refuses `half` and `float` on any quantized model. Packed bytes come to no harm by them."""
    return model.to(dtype)


def _resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    if any(hasattr(each, "format_name") for each in (model.get_input_embeddings(), model.get_output_embeddings())):
        raise ValueError("Packed embeddings cannot be resized. Resize the float model, and then optimize it.")
    return type(model).resize_token_embeddings(model, *args, **kwargs)


def _methods(model: nn.Module) -> dict[str, Callable[..., Any]]:
    methods: dict[str, Callable[..., Any]] = {"save_low_bit": save, "to": _to, "xpu": _xpu}
    if isinstance(model, PreTrainedModel):
        methods |= {
            "save_pretrained": save,
            "half": partial(_cast, torch.float16),
            "float": partial(_cast, torch.float32),
            "resize_token_embeddings": _resize_token_embeddings,
        }
    if isinstance(model, GenerationMixin):
        methods |= {"generate": generate, PROCESSOR_FACTORY: logits_processors}
    return methods


class _Method(partial):
    """Bound to its model, in a way that `copy.deepcopy` and `pickle` follow."""


def attach(model: nn.Module) -> None:
    for name, method in _methods(model).items():
        vars(model).setdefault(name, _Method(method, model))


def detach(model: nn.Module) -> None:
    for name in [name for name, value in vars(model).items() if isinstance(value, _Method)]:
        del vars(model)[name]
