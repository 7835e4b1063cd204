"""Tensors that can be read and not written: a write to a decoded copy of packed weights would be lost."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_dropping_writes: ContextVar[bool] = ContextVar("dropping_writes", default=False)


@contextmanager
def dropping_writes() -> Iterator[None]:
    """For a model's own initialiser, which runs over weights that have just been loaded."""
    token = _dropping_writes.set(True)
    try:
        yield
    finally:
        _dropping_writes.reset(token)


def writes_are_dropped() -> bool:
    return _dropping_writes.get()


class ReadOnly(Tensor):
    """Every operator runs on `plain()`. Views of it are read-only too, and copies are ordinary tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    held: Tensor

    def __new__(cls, held: Tensor, requires_grad: bool = False) -> Any:
        return cls.around(held)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def around(cls, held: Tensor) -> Any:
        """It shares the memory of `held`, so that code which goes around torch's dispatcher finds some."""
        with torch.inference_mode(False):  # A view of an ordinary tensor cannot be an inference tensor.
            if type(held) is Tensor:
                tensor = Tensor._make_subclass(cls, held)
            else:  # A tracer's stand-in.
                tensor = Tensor._make_wrapper_subclass(
                    cls, held.shape, held.stride(), dtype=held.dtype, device=held.device
                )
        tensor.held = held
        return tensor

    def plain(self) -> Tensor:
        return self.held

    def accepts_copy(self, source: Tensor) -> bool:
        """Makes `copy_(source)` true, if that needs no edit. Distributed training copies a weight over itself."""
        values = self.plain()
        return source.shape == self.shape and torch.equal(values, source.to(values.device, values.dtype))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is aten.detach_.default:
            return args[0]
        if func._schema.is_mutable and (target := _written(func, args, kwargs)) is not None:
            if writes_are_dropped() or (func is aten.copy_.default and target.accepts_copy(args[1])):
                return target if func._schema.returns else None
            raise _refusal(func.overloadpacket.__name__)
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # Inference mode leaves this to us.
            return result
        return cls.read(func, args, kwargs)

    @classmethod
    def read(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with torch.inference_mode(False) if func.is_view else nullcontext():
            args, kwargs = tree_map_only(ReadOnly, lambda tensor: tensor.plain(), (args, kwargs))
            result = func(*args, **kwargs)
        return tree_map_only(Tensor, ReadOnly, result) if func.is_view else result

    # What follows goes around torch's dispatcher.

    def apply_(self, *args: Any, **kwargs: Any) -> Tensor:
        raise _refusal("by a function")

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
        return self.held.__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.plain()!r})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], context: Any, size: Any, stride: Any) -> Tensor:
        return ReadOnly(tensors["held"])


def _refusal(how: str) -> ValueError:
    return ValueError(
        f"Packed weights cannot be edited in place ({how}). Assign an edited clone() to the weight's .data, or "
        "start from ipex_lowbit.dequantize(model). To merge an adapter, call "
        "dequantize(peft_model).merge_and_unload()."
    )


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> ReadOnly | None:
    """The first read-only tensor that an operator would write to."""
    declared = func._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    outputs = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    return next((each for each in tree_leaves(outputs) if isinstance(each, ReadOnly)), None)
