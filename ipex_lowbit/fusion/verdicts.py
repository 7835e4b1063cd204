"""Which description a layer runs by: its class's, once that is proved, or else a guess that holds."""

from typing import Any, NamedTuple

from torch import nn

from ..backends.cpu.isolation import isolated
from ..errors import Unsupported
from ..models.registry import describe, describe_with, describer_of
from ..spec import Layer
from .guards import Guards, settings_of
from .guessing import Guess, guess
from .proof import prove

_SCALARS = (bool, int, float, str, type(None))
_MOST_FAILED_GUESSES = 3  # After that many in a row, layers that differ only in their place are not probed.


class Verdict(NamedTuple):
    tuple_length: int  # The layer returns its hidden states first in a tuple of this length, or else bare.
    guess: Guess | None = None


def _settings(values: dict[str, Any], in_full: bool) -> list[tuple[str, Any]]:
    """What may tell a module's arithmetic from that of another of its class."""
    if in_full:
        return [
            (name, repr(value)) for name, value in values.items() if isinstance(value, (*_SCALARS, list, tuple, dict))
        ]
    if isinstance(values.get("layer_idx"), int):
        values = values | {"layer_idx": min(values["layer_idx"], 1)}  # A use of the index shows in the first or second.
    return [(name, value) for name, value in values.items() if isinstance(value, _SCALARS)]


def _judge(layer: nn.Module, is_described: bool) -> Verdict | str:
    try:
        if is_described:
            return Verdict(prove(layer))
        found = guess(layer)
        return Verdict(found.tuple_length, found)
    except Unsupported as why:
        return str(why) if is_described else f"{type(layer).__name__} has no description, and none was guessed: {why}"


def _key(layer: nn.Module, guards: Guards, in_full: bool) -> tuple[Any, ...]:
    key: list[Any] = [guards.code, describer_of(layer)]
    for name, part in layer.named_modules():
        key += [name, *_settings({each: vars(part)[each] for each in settings_of(part)}, in_full)]
        key += [(each, tensor.shape) for each, tensor in part._parameters.items() if tensor is not None]
    return *key, *(pair for config in guards.configs for pair in _settings(config, in_full))


class Verdicts:
    """One model's verdicts. Layers with the same classes, code and settings share one."""

    def __init__(self) -> None:
        self.known: dict[Any, Verdict | str] = {}
        self.failures: dict[Any, list[str]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Verdicts, ()

    def require(self, layer: nn.Module, guards: Guards) -> tuple[Layer, Verdict]:
        """Raises `Unsupported` if the layer has no description that holds."""
        describer = describer_of(layer)
        description = describer and describe(layer)
        if reason := guards.replaced_code():
            raise Unsupported(reason)
        if (verdict := self.known.get(key := _key(layer, guards, not describer))) is None:
            failures = self.failures.setdefault(_key(layer, guards, False), [])
            if len(failures) >= _MOST_FAILED_GUESSES:
                raise Unsupported(failures[-1])
            verdict = self.known[key] = isolated(lambda: _judge(layer, describer is not None))
            failures[:] = [*failures, verdict] if isinstance(verdict, str) else []
        if isinstance(verdict, str):
            raise Unsupported(verdict)
        return description or describe_with(verdict.guess, layer), verdict  # type: ignore[arg-type]
