"""The arguments of a layer's stock forward."""

import inspect
from typing import Any

from torch import nn

from ..errors import Unsupported

# Cross attention's source and mask. With the first pair a call that has no source leaves cross attention out.
ENCODER_NAMES = ("encoder_hidden_states", "encoder_attention_mask")
IMAGE_NAMES = ("cross_attention_states", "cross_attention_mask")


class Signature:
    def __init__(self, layer: nn.Module) -> None:
        _, *parameters = inspect.signature(type(layer).forward).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.positions = [each.name for each in named if each.kind is not each.KEYWORD_ONLY]
        self.defaults = {each.name: None if each.default is each.empty else each.default for each in named}
        self.required = {each.name for each in named if each.default is each.empty}
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.source_names = ENCODER_NAMES if ENCODER_NAMES[0] in self.defaults else IMAGE_NAMES
        self.is_ragged = "cu_seqlens" in self.required  # Its hidden states are several sequences end to end.
        self.is_stock = type(layer).__module__.startswith("transformers.")
        self.takes_bias = self.is_stock and "position_bias" in self.defaults

    def __contains__(self, name: str) -> bool:
        return name in self.defaults

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.positions, args, strict=False)) | kwargs

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The hidden states, and the arguments by name."""
        if len(args) == 1:
            x, arguments = args[0], kwargs
        else:
            arguments = self.by_name(args, kwargs)
            if len(arguments) != len(args) + len(kwargs) or not self.positions:
                raise Unsupported("its arguments do not fit its forward")
            x = arguments.get(self.positions[0])
        if not self.takes_any and not arguments.keys() <= self.defaults.keys():
            raise Unsupported("its arguments do not fit its forward")
        return x, arguments

    def replaced(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], name: str, value: Any
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same call with another value for one argument."""
        if name not in self.positions[: len(args)]:
            return args, kwargs | {name: value}
        place = self.positions.index(name)
        return (*args[:place], value, *args[place + 1 :]), kwargs


def cache_in(arguments: dict[str, Any]) -> Any:
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache
