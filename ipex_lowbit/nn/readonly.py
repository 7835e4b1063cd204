"""Tensors that can be read and not written: a write to a decoded copy of packed weights would be lost."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import (
    make_subclass,
    make_wrapper_subclass,
    no_torch_function,
    schema_of,
    tree_leaves,
    tree_map_only,
)

aten = torch.ops.aten
_dropping_writes: ContextVar[bool] = ContextVar("dropping_writes", default=False)


@contextmanager
def dropping_writes() -> Iterator[None]:
    """Ignores writes to read-only tensors, for a model's own initialiser, which runs over freshly loaded weights."""
    token = _dropping_writes.set(True)
    try:
        yield
    finally:
        _dropping_writes.reset(token)


def writes_are_dropped() -> bool:
    return _dropping_writes.get()


class ReadOnly(Tensor):
    """A tensor whose operators all run on `plain()`. Its views are read-only too, and its copies are ordinary."""

    __torch_function__ = no_torch_function
    wrapped: Tensor

    def __new__(cls, wrapped: Tensor, requires_grad: bool = False) -> Any:
        return cls.wrap(wrapped)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def wrap(cls, wrapped: Tensor) -> Any:
        """Wraps a tensor and shares its memory, so that code which bypasses torch's dispatcher finds some to read."""
        with torch.inference_mode(False):  # A view of an ordinary tensor cannot be an inference tensor.
            if type(wrapped) is Tensor:
                tensor = make_subclass(cls, wrapped)
            else:  # The tensor is a tracer's fake one, or another subclass.
                tensor = make_wrapper_subclass(
                    cls, wrapped.shape, wrapped.stride(), dtype=wrapped.dtype, device=wrapped.device
                )
        tensor.wrapped = wrapped
        return tensor

    def plain(self) -> Tensor:
        return self.wrapped

    def try_copy(self, source: Tensor) -> bool:
        """Returns whether `copy_(source)` is satisfied without an in-place edit.

        Distributed training copies a weight over itself, and that must succeed.
        """
        values = self.plain()
        return source.shape == self.shape and torch.equal(values, source.to(values.device, values.dtype))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten.detach_.default:
            return args[0]
        if schema_of(func).is_mutable and (target := _first_write_target(func, args, kwargs)) is not None:
            if writes_are_dropped() or (func is aten.copy_.default and target.try_copy(args[1])):
                return target if schema_of(func).returns else None
            raise _edit_error(func.overloadpacket.__name__)
        # Inference mode leaves the decomposition of composite operators to the subclass.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        return cls.dispatch_read(func, args, kwargs)

    @classmethod
    def dispatch_read(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with torch.inference_mode(False) if func.is_view else nullcontext():
            args, kwargs = tree_map_only(ReadOnly, lambda tensor: tensor.plain(), (args, kwargs))
            result = func(*args, **kwargs)
        return tree_map_only(Tensor, ReadOnly, result) if func.is_view else result

    # The methods below bypass torch's dispatcher, so each needs an override.

    def apply_(self, *args: Any, **kwargs: Any) -> Tensor:
        raise _edit_error("by a function")

    map_ = map2_ = apply_

    def numpy(self, *, force: bool = False) -> Any:
        array = self.plain().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.plain().tolist()

    def __format__(self, specification: str) -> str:
        return format(self.plain(), specification) if not self.ndim else super().__format__(specification)

    def __dlpack__(self, **options: Any) -> Any:
        return self.plain().clone().__dlpack__(**options)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.wrapped.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.plain()!r})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["wrapped"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], context: Any, size: Any, stride: Any) -> Tensor:
        return ReadOnly(tensors["wrapped"])


def _edit_error(how: str) -> ValueError:
    return ValueError(
        f"Packed weights cannot be edited in place ({how}). Assign an edited clone() to the weight's .data, or "
        "start from ipex_lowbit.dequantize(model). To merge an adapter, call "
        "dequantize(peft_model).merge_and_unload()."
    )


def _first_write_target(func: Any, args: Any, kwargs: dict[str, Any]) -> ReadOnly | None:
    """Returns the first read-only tensor that an operator would write to, or None."""
    declared = schema_of(func).arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    outputs = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    return next((each for each in tree_leaves(outputs) if isinstance(each, ReadOnly)), None)
