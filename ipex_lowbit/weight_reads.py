"""Finds the modules whose `weight` a parent reads in its forward. Packed bytes would mean nothing to that code."""

import dis
import functools
import inspect
from collections.abc import Iterator
from itertools import islice, pairwise
from types import CodeType
from typing import Literal

from torch import nn

# Code that reads only the dtype, and makes an exception for int8, was written with packed weights in mind: T5's MLP.
Read = Literal["values", "dtype unless int8"]


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _forward_code(kind: type) -> Iterator[CodeType]:
    """`forward`, and the methods that it names, and so on."""
    waiting, seen = ["forward"], {"forward", "__init__", *dir(nn.Module)}
    while waiting:
        name = waiting.pop()
        for base in kind.__mro__:
            method = vars(base).get(name)
            function = inspect.unwrap(method) if inspect.isfunction(method) else None
            for code in _code_objects(function.__code__) if inspect.isfunction(function) else ():
                yield code
                waiting += set(code.co_names) - seen
                seen.update(code.co_names)


def _attribute_loads(code: CodeType) -> list[str | None]:
    """For each instruction, the attribute that it reads, if it reads one."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    return [step.argval if step.opname in ("LOAD_ATTR", "LOAD_METHOD") else None for step in steps]


@functools.cache
def _reads(kind: type) -> dict[str, Read]:
    """The attribute names x for which the class's forward holds `....x.weight`."""
    reads: dict[str, Read] = {}
    for code in _forward_code(kind):
        if "weight" not in code.co_names:
            continue
        names = _attribute_loads(code)
        for owner, attribute, then in zip(names, names[1:], names[2:], strict=False):
            if owner and attribute == "weight" and then != "device":
                allows_for_bytes = "int8" in code.co_names and then in ("dtype", None) and _only_dtype(names, owner)
                reads[owner] = "dtype unless int8" if allows_for_bytes and reads.get(owner) != "values" else "values"
    return reads


def _only_dtype(names: list[str | None], owner: str) -> bool:
    """Whether all reads of the owner's weight ask for its dtype, but for one `isinstance` check."""
    after = [
        then
        for first, second, then in zip(names, names[1:], names[2:], strict=False)
        if (first, second) == (owner, "weight")
    ]
    return "dtype" in after and len(after) - after.count("dtype") <= 1


@functools.cache
def _dtype_sources(kind: type) -> set[str]:
    """The attribute names x for which any method holds `next(self.x.parameters()).dtype` or its like."""
    functions = [
        inspect.unwrap(each) for base in kind.__mro__ for each in vars(base).values() if inspect.isfunction(each)
    ]
    codes = [
        each.__code__
        for each in functions
        if inspect.isfunction(each) and {"parameters", "dtype"} <= set(each.__code__.co_names)
    ]
    return {
        owner
        for names in map(_attribute_loads, codes)
        for owner, then in pairwise(names)
        if owner and then == "parameters"
    }


def weight_reads(model: nn.Module) -> dict[nn.Module, tuple[Read, str]]:
    """For each module whose weight is read: how, and by what class."""
    found: dict[nn.Module, tuple[Read, str]] = {}
    for parent in model.modules():
        kind: type = type(parent)
        reads = _reads(kind)
        for name, module in parent.named_modules(remove_duplicate=False) if reads else ():
            read = reads.get(name.rpartition(".")[2])
            if read and (read == "values" or module not in found):
                found[module] = read, kind.__name__
        for child in filter(None, map(parent._modules.get, _dtype_sources(kind))):
            for first in islice((each for each in child.modules() if list(each.parameters(recurse=False))), 1):
                found[first] = "values", kind.__name__
    return found
