"""Which layer classes have a description."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torch import nn

from ..errors import Unsupported
from ..introspection import stock_class
from ..spec import Layer
from ..spec.checks import check_layer
from ..spec.projections import is_lora

Describer = Callable[..., Layer]
Registered = TypeVar("Registered", bound=Describer)


class _Entry(NamedTuple):
    describer: Describer
    package: str | None


_REGISTRY: dict[type | str, list[_Entry]] = {}


def describes(*layers: type | str, package: str | None = None) -> Callable[[Registered], Registered]:
    """Registers a function that maps a live layer onto a `Layer` or a `Block`.

    A layer is a class or a class name, and matches exactly: a subclass may differ in arithmetic. With `package`,
    the class and the parts it is built from must come from that package.
    """

    def register(describer: Registered) -> Registered:
        for layer in layers:
            _REGISTRY.setdefault(layer, []).insert(0, _Entry(describer, package))
        return describer

    return register


def _entry(module: nn.Module) -> _Entry | None:
    kind = type(module)
    entries = _REGISTRY.get(kind, []) + _REGISTRY.get(kind.__name__, [])
    home = f"{kind.__module__}."
    return next((each for each in entries if each.package is None or home.startswith(f"{each.package}.")), None)


def is_described(module: nn.Module) -> bool:
    return _entry(module) is not None


def describer_of(module: nn.Module) -> Describer | None:
    return entry.describer if (entry := _entry(module)) else None


def describe(layer: nn.Module) -> Layer:
    """The checked description of a layer as it is now, or `Unsupported` with the reason."""
    entry = _entry(layer)
    if entry is None:
        raise Unsupported(f"{type(layer).__name__} has no description")
    for name, part in layer.named_children() if entry.package else ():
        if part._modules and stock_class(part).__module__ != type(layer).__module__ and not is_lora(part):
            raise Unsupported(f"its {name} is replaced by {type(part).__name__}")
    return describe_with(entry.describer, layer)


def describe_with(describer: Describer, layer: nn.Module) -> Layer:
    try:
        description = describer(layer)
        check_layer(description)
    except AttributeError as error:
        raise Unsupported(f"it differs from its description: {error}") from error
    return description
