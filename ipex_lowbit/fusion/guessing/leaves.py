"""The parts of a layer whose arithmetic is known: linears, norms, activations, routers and experts."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from ...errors import Unsupported
from ...spec import Norm
from ...spec.probes import identify_activation
from ...spec.projections import features, is_lora
from ...transformers_internals import is_experts


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    """The module and those in it, but for the insides of adapters and experts."""
    yield module
    for child in () if is_lora(module) or is_experts(module) else module.children():
        yield from _outermost(child)


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_lora(module)


def may_be_layer(module: nn.Module) -> bool:
    """A quick test that spares most other modules the probes."""
    parts = list(_outermost(module))
    holds_layers = any(isinstance(each, nn.ModuleList) for each in parts)
    return not holds_layers and sum(map(_is_linear, parts)) >= 2 and type(module).forward is not nn.Module.forward


def numbers_in(*modules: nn.Module) -> list[float]:
    """The settings of those modules and of their configs that might be a factor."""
    tables = [vars(each) for module in modules for each in (module, vars(module).get("config", module))]
    values = (value for table in tables for value in table.values() if type(value) is float and value)
    return list(dict.fromkeys(values))


class Leaves:
    def __init__(self, layer: nn.Module) -> None:
        self.layer, parts = layer, list(dict.fromkeys(_outermost(layer)))
        self.parents = {child: part for part in parts for child in part.children()}
        self.experts = list(filter(is_experts, parts))
        self.routers = {each: self._router_of(each) for each in self.experts}
        scorers = set(self.routers.values())
        self.linears = [each for each in parts if _is_linear(each) and each not in scorers]
        self.norms: dict[nn.Module, Norm] = {}
        self.activations: list[nn.Module] = []
        for part in parts:
            if not part._modules and not _is_linear(part) and part not in scorers:
                with contextlib.suppress(Unsupported):
                    self.norms[part] = Norm.of(part)
                with contextlib.suppress(Unsupported):
                    identify_activation(part)
                    self.activations.append(part)
        known = {*self.linears, *self.norms, *self.experts, *scorers}
        # These may be layer scales.
        self.vectors = [each for part in parts if part not in known for each in part.parameters(recurse=False)]
        if len(self.linears) < 2:
            raise Unsupported("it has fewer than two linears")
        self.width = features(self.linears[0])[1]
        for name, parameter in layer.named_parameters():
            if parameter.ndim != 1 and any(parameter is each for each in self.vectors):
                raise Unsupported(f"its {name} is no part of a linear, a norm or experts")

    def _router_of(self, experts: Any) -> nn.Module:
        """The module beside the experts that has a row of weights for each of them."""
        shape = experts.down_proj.shape
        wanted = (shape[0], shape[2 if experts.is_transposed else 1])
        for part in self.parents[experts].children():
            if getattr(getattr(part, "weight", None), "shape", None) == wanted:
                return part
        raise Unsupported("its experts have no plain router beside them")
