"""Finds out where a function was written, and whether something has replaced it."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

LIBRARIES = ("builtins", "torch", "transformers", "kernels")


def stock_class(module: nn.Module) -> type:
    """Returns the class that a module had before it was packed."""
    return vars(type(module)).get("stock_class", type(module))


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def home_of(function: Any) -> str:
    """Returns the module in which a callable was written. Unlike `__module__`, `functools.wraps` cannot copy this."""
    if isinstance(function, FunctionType):
        return function.__globals__.get("__name__", "builtins")
    return type(function).__module__


def with_wrappers(function: Any) -> list[Any]:
    chain = [
        function.__wrapped__ if hasattr(function, "cache_parameters") else function
    ]  # `lru_cache` changes nothing.
    if isinstance(function, nn.Module) and home_of(type(function).forward).startswith("kernels."):
        # Where the kernels package is installed, transformers turns functions such as RoPE into modules.
        held = inspect.getclosurevars(type(function).forward).nonlocals.values()
        chain += filter(inspect.isfunction, held)
    while isinstance(chain[-1], FunctionType) and hasattr(chain[-1], "__wrapped__") and len(chain) < 100:
        chain.append(chain[-1].__wrapped__)
    return chain


def is_patched(function: Any, module_name: str) -> bool:
    """Returns whether a callable of `module_name` was written neither there nor in a library's shared code."""
    homes = {home_of(each) for each in with_wrappers(function)} - {module_name}
    return any(home.partition(".")[0] not in LIBRARIES or home.startswith("transformers.models.") for home in homes)
