"""`cpu_embedding`: an embedding that stays in host memory while its model moves to a device."""

from typing import Any

import torch
from torch import Tensor, nn

from .bound import Bound, bound_function
from .casts import Conversion, destination

_CPU = torch.device("cpu")


class OnHost:
    """Stands in for the embedding's `_apply`, and carries ids to the host and their rows to the model's device."""

    def __init__(self, embedding: Any) -> None:
        self.device = embedding.weight.device
        self.hooks = [
            embedding.register_forward_pre_hook(self.ids_to_host),
            embedding.register_forward_hook(self.rows_to_device),
        ]
        # The same memory in a parameter of its own, so that a tied head can move without it.
        embedding.weight = nn.Parameter(embedding.weight.detach().cpu(), requires_grad=False)
        vars(embedding)["_apply"] = Bound(self, embedding)
        self(embedding, lambda tensor: tensor)

    def __call__(self, embedding: Any, convert: Conversion, recurse: bool = True) -> nn.Module:
        self.device = destination(convert, torch.float32, self.device)[1]
        _hold_weight(embedding, as_parameter=True)
        type(embedding)._apply(
            embedding, lambda tensor: tensor.to(_CPU, destination(convert, tensor.dtype, _CPU)[0]), recurse
        )
        # transformers takes a model's first parameter for its device, so away from home the weight is a buffer.
        _hold_weight(embedding, as_parameter=self.device == _CPU)
        return embedding

    def ids_to_host(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(arg.cpu() for arg in args)

    def rows_to_device(self, module: nn.Module, args: tuple[Tensor, ...], rows: Tensor) -> Tensor:
        return rows.to(self.device)

    def remove(self, embedding: Any) -> None:
        for hook in self.hooks:
            hook.remove()
        del embedding._apply
        _hold_weight(embedding, as_parameter=True)
        embedding.to(self.device)


def _hold_weight(embedding: Any, as_parameter: bool) -> None:
    weight = embedding.weight.detach()
    del embedding.weight
    if as_parameter:
        embedding.weight = nn.Parameter(weight, requires_grad=False)
    else:
        embedding.register_buffer("weight", weight)


def keep_on_host(embedding: nn.Module, wanted: bool) -> None:
    current = bound_function(embedding, "_apply")
    if wanted and not isinstance(current, OnHost):
        OnHost(embedding)
    elif not wanted and isinstance(current, OnHost):
        current.remove(embedding)
