"""A description with names in place of a stand-in's modules and tensors, to be filled in from the layer itself."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from ...errors import Unsupported
from ...spec import Layer


@dataclass(frozen=True)
class _Name:
    path: str


def _mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(each, convert) for each in value)
    if not is_dataclass(value) or isinstance(value, _Name | type):
        return convert(value)
    return replace(value, **{each.name: _mapped(getattr(value, each.name), convert) for each in fields(value)})


def template_of(description: Layer, stand_in: nn.Module) -> Any:
    """Raises `Unsupported` if the description leaves a parameter out, since some call may use it."""
    named = (*stand_in.named_modules(), *stand_in.named_parameters(), *stand_in.named_buffers())
    paths, used = {id(each): path for path, each in named}, set[str]()

    def name(value: Any) -> Any:
        if not isinstance(value, Tensor | nn.Module):
            return value
        used.add(paths[id(value)])
        return _Name(paths[id(value)])

    template = _mapped(description, name)
    for path, _ in stand_in.named_parameters():
        if not any(f"{path}.".startswith(f"{each}.") for each in used):
            raise Unsupported(f"its {path} has no place in the description")
    return template


def filled(template: Any, layer: nn.Module) -> Layer:
    return _mapped(template, lambda value: attrgetter(value.path)(layer) if isinstance(value, _Name) else value)
