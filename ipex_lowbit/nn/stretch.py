"""The calls of one `generate()`, in which each token calls a layer as the last one did."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from ..backends.call import LayerCall
from ..backends.cpu import NativeBlock
from ..backends.cpu.repeat import Repeat
from .plan import Plan


class Stretch:
    """Keeps each layer's last call, if the next token can repeat it."""

    def __init__(self) -> None:
        self._last: dict[Plan, tuple[Any, Any, Repeat]] = {}

    def remember(self, plan: Plan, call: LayerCall, arguments: dict[str, Any]) -> None:
        runner, cache = plan.runner, arguments.get("cache")
        if isinstance(runner, NativeBlock) and cache is not None and Repeat.serves(call):
            self._last[plan] = (cache, arguments.get("is_causal"), Repeat(runner.run, call))

    def repeat(self, plan: Plan, x: Any, arguments: dict[str, Any]) -> Tensor | None:
        if (last := self._last.get(plan)) is None or arguments.get("attention_mask") is not None:
            return None
        cache, causal, repeat = last
        if cache.layers[plan.index] is not repeat.cache or arguments.get("cache") is not cache:
            return None
        if arguments.get("is_causal") is not causal or (plan.window and repeat.cache.in_view >= plan.window):
            return None
        return repeat(x, arguments.get("position_embeddings"))


STRETCH: ContextVar[Stretch | None] = ContextVar("stretch", default=None)


@contextmanager
def repeating_calls() -> Iterator[None]:
    token = STRETCH.set(Stretch())
    try:
        yield
    finally:
        STRETCH.reset(token)
