"""Finds the norms, factors and sums around a layer's ops, by following the hidden states through it."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from torch import Tensor

from ...errors import Unsupported
from ...spec import Layer, Sublayer
from .leaves import Leaves, numbers_in
from .ops import Found
from .trace import Event, is_close


class _Search:
    def __init__(self, leaves: Leaves, events: list[Event], expected: Tensor) -> None:
        self.norms = [(leaves.norms[each.module], each) for each in events if each.module in leaves.norms]
        self.factors: list[dict[str, Any]] = [{}, *({"multiplier": each} for each in numbers_in(leaves.layer))]
        self.factors += [{"scale": each} for each in leaves.vectors if each.shape == (leaves.width,)]
        self.expected = expected

    def _after(self, x: Tensor) -> list[tuple[Any, Tensor]]:
        """What a norm has made of `x`, if one has read it; and `x` itself."""
        return [*((norm, event.output) for norm, event in self.norms if is_close(x, event.input)), (None, x)]

    def sublayers(self, ops: list[Found], x: Tensor, shared: Tensor | None) -> Iterator[list[Sublayer[Any]]]:
        """Each way in which the ops lead from `x` to the output. The op before them has read `shared`."""
        if not ops:
            yield from [[]] if is_close(x, self.expected) else []
            return
        (op, op_input, output), *rest = ops
        for read in (x, shared)[: 1 if shared is None else 2]:
            assert read is not None
            pre_norms = [norm for norm, normed in self._after(read) if is_close(normed, op_input)]
            for pre_norm, (post_norm, update), factor in product(pre_norms, self._after(output), self.factors):
                for sum_norm, total in self._after(x + update * next(iter(factor.values()), 1)):
                    own = Sublayer(pre_norm, op, post_norm, sum_norm=sum_norm, shares_input=read is not x, **factor)
                    yield from ([own, *others] for others in self.sublayers(rest, total, read))


def layer_around(leaves: Leaves, ops: list[Found], events: list[Event], x: Tensor, expected: Tensor) -> Layer:
    if len(ops) <= 4:  # The search grows with a power of their number.
        for sublayers in _Search(leaves, events, expected).sublayers(ops, x, None):
            return Layer(sublayers)
    raise Unsupported("its ops are not joined by plain norms and sums")
