"""`cpu_embedding`: an embedding that stays in host memory while its model moves to a device."""

from typing import Any

import torch
from torch import Tensor, nn

from .casts import Conversion, destination
from .packed import PackedModule

_CPU = torch.device("cpu")


class OnHost:
    """Stands in for the embedding's `_apply`, and carries ids to the host and their rows to the model's device."""

    def __init__(self, embedding: Any) -> None:
        self.embedding, self.device = embedding, embedding.weight.device
        weight = embedding.packed() if isinstance(embedding, PackedModule) else embedding.weight
        # The same memory in a parameter of its own, so that a tied head can move without it.
        embedding.weight = nn.Parameter(weight.detach().cpu(), requires_grad=False)
        self.hooks = [
            embedding.register_forward_pre_hook(self.ids_to_host),
            embedding.register_forward_hook(self.rows_to_device),
        ]
        vars(embedding)["_apply"] = self
        self(lambda tensor: tensor)

    def __call__(self, convert: Conversion, recurse: bool = True) -> nn.Module:
        embedding = self.embedding
        self.device = destination(convert, torch.float32, self.device)[1]
        self._hold_weight(as_parameter=True)
        type(embedding)._apply(
            embedding, lambda tensor: tensor.to(_CPU, destination(convert, tensor.dtype, _CPU)[0]), recurse
        )
        # transformers takes a model's first parameter for its device, so away from home the weight is a buffer.
        self._hold_weight(as_parameter=self.device == _CPU)
        return embedding

    def _hold_weight(self, as_parameter: bool) -> None:
        weight = self.embedding.weight.detach()
        del self.embedding.weight
        if as_parameter:
            self.embedding.weight = nn.Parameter(weight, requires_grad=False)
        else:
            self.embedding.register_buffer("weight", weight)

    def ids_to_host(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(arg.cpu() for arg in args)

    def rows_to_device(self, module: nn.Module, args: tuple[Tensor, ...], rows: Tensor) -> Tensor:
        return rows.to(self.device)

    def remove(self) -> None:
        for hook in self.hooks:
            hook.remove()
        del self.embedding._apply
        self._hold_weight(as_parameter=True)
        self.embedding.to(self.device)


def keep_on_host(embedding: nn.Module, wanted: bool) -> None:
    current = vars(embedding).get("_apply")
    if wanted and not isinstance(current, OnHost):
        OnHost(embedding)
    elif not wanted and isinstance(current, OnHost):
        current.remove()
