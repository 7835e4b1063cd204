"""A tensor that is computed only if something reads more than its size."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import tree_map_only


class LazyTensor(Tensor):
    """mllama asks every layer for `keys.numel()` at every step, which must not decode the whole cache."""

    compute: Callable[[], Tensor]

    @classmethod
    def of(cls, compute: Callable[[], Tensor], shape: tuple[int, ...]) -> "LazyTensor":
        tensor = torch.empty(shape, device="meta").as_subclass(cls)
        tensor.compute = compute
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.numel:
            return super().__torch_function__(func, types, args, kwargs)
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.compute(), (args, kwargs or {}))
        return func(*args, **kwargs)
