"""A stretch of calls in which none of the caller's code runs, so that one look at each layer is enough."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from ..backends.call import LayerCall
from ..backends.cpu import NativeBlock
from ..backends.cpu.repeat import Passed, Repeat
from ..hf import internals
from .plan import Plan
from .watch import GLOBAL_HOOKS


class Stretch:
    """Keeps each layer's last call, if the next token can repeat it."""

    def __init__(self) -> None:
        self._passed = Passed()
        self._last: dict[Plan | None, tuple[Any, int | None, Repeat]] = {}

    def remember(self, plan: Plan, call: LayerCall, arguments: dict[str, Any]) -> None:
        runner, cache = plan.runner, arguments.get("cache")
        if isinstance(runner, NativeBlock) and cache is not None and Repeat.serves(call):
            self._last[plan] = (cache, plan.index, Repeat(runner.run, runner.struct, call, self._passed))

    def repeat(self, plan: Plan | None, x: Any, arguments: dict[str, Any]) -> Tensor | None:
        if (last := self._last.get(plan)) is None or arguments.get("attention_mask") is not None:
            return None
        cache, index, repeat = last
        if cache.layers[index] is not repeat.cache or arguments.get("cache") is not cache:
            return None
        return repeat(x, arguments.get("position_embeddings"))


UNDISTURBED: ContextVar[Stretch | None] = ContextVar("undisturbed", default=None)


def _runs_foreign_code(module: nn.Module) -> bool:
    hooks = module._forward_hooks.values()
    return (
        bool(module._forward_pre_hooks)
        or "_hf_hook" in vars(module)
        or not all(map(internals.is_capturing_hook, hooks))
    )


@contextmanager
def undisturbed(model: nn.Module, has_callbacks: bool) -> Iterator[None]:
    quiet = not (has_callbacks or any(GLOBAL_HOOKS) or any(map(_runs_foreign_code, model.modules())))
    token = UNDISTURBED.set(Stretch() if quiet else None)
    try:
        yield
    finally:
        UNDISTURBED.reset(token)
