"""Finds the modules whose `weight` a parent reads in its forward. Each such read would decode a packed one."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType

from torch import nn

from ..introspection import code_objects

_METADATA = ("device", "dtype", "shape", "size", "ndim", "requires_grad")


def _forward_code(kind: type) -> Iterator[CodeType]:
    """Yields the code of `forward` and of every method that it refers to, directly or not."""
    waiting, seen = ["forward"], {"forward", "__init__", *dir(nn.Module)}
    while waiting:
        name = waiting.pop()
        for base in kind.__mro__:
            method = vars(base).get(name)
            function = inspect.unwrap(method) if inspect.isfunction(method) else None
            for code in code_objects(function.__code__) if inspect.isfunction(function) else ():
                yield code
                waiting += set(code.co_names) - seen
                seen.update(code.co_names)


def _attribute_loads(code: CodeType) -> list[str | None]:
    """Returns, for each instruction, the attribute that it reads, or None."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    return [step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for step in steps]


@functools.cache
def _weight_owners(kind: type) -> set[str]:
    """Returns each attribute name x for which the class's forward reads the values of `x.weight`."""
    owners: set[str] = set()
    for code in _forward_code(kind):
        names = _attribute_loads(code) if "weight" in code.co_names else []
        reads = [
            (owner, then)
            for owner, attribute, then in zip(names, names[1:], names[2:], strict=False)
            if owner and attribute == "weight"
        ]
        values = [owner for owner, then in reads if then not in _METADATA]
        # T5's MLP checks once that the weight is a tensor, and then asks for its dtype.
        checked = {owner for owner, then in reads if then == "dtype" and "isinstance" in code.co_names}
        owners.update(owner for owner in values if owner not in checked or values.count(owner) > 1)
    return owners


def weight_reads(model: nn.Module) -> dict[nn.Module, str]:
    """Maps each module whose weight a parent reads to the name of that parent's class."""
    found = {}
    for parent in model.modules():
        kind: type = type(parent)
        for name, module in parent.named_modules(remove_duplicate=False) if _weight_owners(kind) else ():
            if name.rpartition(".")[2] in _weight_owners(kind):
                found[module] = kind.__name__
    return found
