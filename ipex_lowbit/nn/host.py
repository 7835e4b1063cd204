"""`cpu_embedding`: an embedding that stays in host memory while its model moves to a device."""

from typing import Any

import torch
from torch import Tensor, nn

from .bound import Bound, bound_function
from .casts import Conversion, destination

_CPU = torch.device("cpu")


class OnHost:
    """Replaces the embedding's `_apply`, and adds hooks that move ids to the host and rows to the model's device."""

    def __init__(self, embedding: Any) -> None:
        self.device, self.parameter = embedding.weight.device, embedding.weight  # A tied head holds the same parameter.
        self.hooks = [
            embedding.register_forward_pre_hook(self.ids_to_host),
            embedding.register_forward_hook(self.rows_to_device),
        ]
        vars(embedding)["_apply"] = Bound(self, embedding)
        self(embedding, lambda tensor: tensor)

    def __call__(self, embedding: Any, convert: Conversion, recurse: bool = True) -> nn.Module:
        self.device = destination(convert, torch.float32, self.device)[1]
        if self.device == _CPU:
            self._hold_as_parameter(embedding)
        elif "weight" in embedding._parameters:
            # A buffer stays behind when the tied head moves, and transformers does not read the model's device from it.
            self.parameter = embedding.weight
            del embedding.weight
            embedding.register_buffer("weight", self.parameter.detach().cpu())
        return type(embedding)._apply(
            embedding, lambda tensor: tensor.to(_CPU, destination(convert, tensor.dtype, _CPU)[0]), recurse
        )

    def _hold_as_parameter(self, embedding: Any) -> None:
        if (weight := embedding._buffers.pop("weight", None)) is not None:
            self.parameter.data = weight
            embedding.weight = self.parameter

    def ids_to_host(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(arg.cpu() for arg in args)

    def rows_to_device(self, module: nn.Module, args: tuple[Tensor, ...], rows: Tensor) -> Tensor:
        return rows.to(self.device)

    def remove(self, embedding: Any) -> None:
        for hook in self.hooks:
            hook.remove()
        del embedding._apply
        self._hold_as_parameter(embedding)
        embedding.to(self.device)


def keep_on_host(embedding: nn.Module, wanted: bool) -> None:
    current = bound_function(embedding, "_apply")
    if wanted and not isinstance(current, OnHost):
        OnHost(embedding)
    elif not wanted and isinstance(current, OnHost):
        current.remove(embedding)
