"""Records what goes into and comes out of each known part of a stand-in."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...errors import Unsupported
from ..stand_in import relative_error
from .leaves import Leaves

TOLERANCE = 1e-4  # Against the largest value. Float32's own error is some twenty times smaller.


class Event(NamedTuple):
    """One call of a module. Its tensors have two dimensions."""

    module: Any
    input: Tensor
    output: Tensor
    others: list[Tensor]  # Its other arguments.


def is_close(got: Tensor, expected: Any, tolerance: float = TOLERANCE) -> bool:
    return got.shape == getattr(expected, "shape", None) and relative_error(got, expected) <= tolerance


def trace(leaves: Leaves, run: Callable[[], Any]) -> tuple[list[Event], Any]:
    """The calls of the linears, norms and experts during `run`, in order, and its result."""
    events = []

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> None:
        x, *others = (each.reshape(-1, each.shape[-1]).clone() for each in (*args, *kwargs.values()))
        events.append(Event(module, x, output.reshape(-1, output.shape[-1]).clone(), others))

    watched = (*leaves.linears, *leaves.norms, *leaves.experts)
    handles = [each.register_forward_hook(record, with_kwargs=True) for each in watched]
    try:
        output = run()
    finally:
        for handle in handles:
            handle.remove()
    if len({each.module for each in events}) < len(events):
        raise Unsupported("it calls one of its parts twice")
    return events, output
