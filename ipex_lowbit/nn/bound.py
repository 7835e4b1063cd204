"""Methods that are attached to one module instance without keeping it alive."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn


class _Released(NamedTuple):
    kind: type
    function: Callable[..., Any]


class Bound:
    """Calls function(module, ...), like a bound method, but holds the module weakly.

    An ordinary bound method in a module's attributes is a reference cycle, so `del model` would free nothing until the
    garbage collector ran. A `Bound` holds the module's attribute dict instead, and removes itself from that dict when
    the module dies. If it is called after that, as in `load().generate(ids)`, it rebuilds the module from the dict.
    """

    __slots__ = ("_attributes", "_kind", "_module", "function")  # `functools.wraps` would copy a `__dict__`.

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self.function, self._kind, self._attributes = function, type(module), vars(module)
        self._module: Callable[[], Any] = weakref.ref(module, self._release)

    def _release(self, reference: Any) -> None:
        for name, value in list(self._attributes.items()):
            if isinstance(value, Bound) and value._attributes is self._attributes:
                self._attributes[name] = _Released(type(value), value.function)

    @property
    def module(self) -> nn.Module:
        module = self._module()
        if module is None:
            module = object.__new__(self._kind)
            module.__dict__ = self._attributes
            for name, value in list(self._attributes.items()):
                if isinstance(value, _Released):
                    self._attributes[name] = value.kind(value.function, module)
            self._module = lambda: module
        return module

    @property
    def __name__(self) -> str:
        return next((name for name, value in self._attributes.items() if value is self), "method")

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(functools.partial(self.function, None))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.function, self.module)


def bound_function(module: nn.Module, name: str) -> Any:
    """Returns the function behind the module's `Bound` method of that name, or None if it has no such method."""
    method = vars(module).get(name)
    return method.function if isinstance(method, Bound) else None
