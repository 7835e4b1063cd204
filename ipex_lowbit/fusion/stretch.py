"""The calls of one `generate()`, in which each token calls a layer as the last one did."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from .. import transformers_internals as internals
from ..backends.call import LayerCall
from ..backends.cpu import NativeBlock
from ..backends.cpu.repeat import Passed, Repeat
from ..nn.bound import Bound
from .guards import GLOBAL_HOOKS
from .plan import Plan


class Stretch:
    """Keeps each layer's last call, if the next token can repeat it.

    A look at every layer for every token costs a small model a tenth of its speed. So while none of the caller's code
    runs, only the tensors and the hooks are looked at, which another thread may load, move or add.
    """

    def __init__(self, runs_foreign_code: bool) -> None:
        self.hooks_made = None if runs_foreign_code else RemovableHandle.next_id
        self.passed = Passed()
        self.last: dict[object, tuple[Plan, int, Repeat]] = {}  # With the count of weights replaced before its check.

    def remember(self, key: object, plan: Plan, replacements: int, call: LayerCall, arguments: dict[str, Any]) -> None:
        self.last.pop(key, None)
        if isinstance(plan.runner, NativeBlock) and "cache" in arguments and Repeat.serves(call):
            self.last[key] = plan, replacements, Repeat(plan.runner, call, arguments, plan.index or 0, plan.window)


STRETCH: ContextVar[Stretch | None] = ContextVar("stretch", default=None)


def _runs_foreign_code(module: nn.Module) -> bool:
    hooks, forward = module._forward_hooks.values(), vars(module).get("forward")
    return (
        bool(module._forward_pre_hooks)
        or not (forward is None or isinstance(forward, Bound))
        or not all(map(internals.is_capturing_hook, hooks))
    )


@contextmanager
def repeating_calls(model: nn.Module, has_callbacks: bool) -> Iterator[None]:
    token = STRETCH.set(Stretch(has_callbacks or any(GLOBAL_HOOKS) or any(map(_runs_foreign_code, model.modules()))))
    try:
        yield
    finally:
        STRETCH.reset(token)
