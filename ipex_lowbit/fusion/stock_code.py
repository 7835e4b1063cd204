"""The code that a layer's stock forward would run, and that its fused forward replaces."""

import inspect
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from .. import transformers_internals as internals
from ..introspection import LIBRARIES, code_objects, home_of, is_patched, stock_class, with_wrappers
from .snapshot import Snapshot


class StockCode:
    """Follows each forward to the methods and functions that it names, and notices when one of them is replaced."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._attributes: dict[tuple[type, str], None] = {}  # Each class and the name of its attribute.
        self._entries: dict[tuple[int, str], dict[str, Any]] = {}  # A namespace, by its id and a name in it.
        self.patches: dict[type, str] = {}  # For each class, the first thing in its reach that has been replaced.
        self.argument_names: set[str] = set()  # All that the code could take from its keyword arguments.
        for kind in dict.fromkeys(map(stock_class, modules)):
            self._kind, self._seen = kind, set[Any]()
            self._attributes[kind, "__call__"] = None
            if home_of(kind.__call__).partition(".")[0] not in LIBRARIES:
                self._visit_method("__call__")
            self._visit_method("forward")
        for kind in {type(each) for each in modules if type(each) is not stock_class(each)}:
            self._attributes[kind, "forward"] = None
            if "forward" in vars(kind) and is_patched(kind.forward, kind.__module__):
                self.patches.setdefault(vars(kind)["stock_class"], f"{kind.__name__}.forward")
        self.snapshot = Snapshot([(table, name) for (_, name), table in self._entries.items()], self._attributes)

    def _visit_method(self, name: str) -> None:
        owner = next((base for base in self._kind.__mro__ if name in vars(base)), nn.Module)
        if name in ("forward", "__call__") or (owner is not nn.Module and inspect.isfunction(vars(owner)[name])):
            self._attributes[self._kind, name] = None
            self._visit(vars(owner)[name], f"{owner.__name__}.{name}", owner.__module__, check=True)

    def _visit(self, function: Any, label: str, module_name: str, check: bool) -> None:
        if check and is_patched(function, module_name):
            self.patches.setdefault(self._kind, label)
        function = with_wrappers(function)[-1]
        if not isinstance(function, FunctionType) or function in self._seen or home_of(function) != module_name:
            return
        self._seen.add(function)
        if module_name == "torch.nn.functional":
            return
        for code in code_objects(function.__code__):
            self.argument_names.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
            self.argument_names.update(each for each in code.co_consts if isinstance(each, str))
            for name in code.co_names:
                self._visit_method(name)
            self._visit_namespace(function.__globals__, code.co_names, set())

    def _visit_namespace(self, namespace: dict[str, Any], names: tuple[str, ...], entered: set[int]) -> None:
        """The bytecode does not say which module a name is looked up in, so each that it names is tried."""
        entered.add(id(namespace))
        module_name = namespace.get("__name__", "builtins")
        for name in names:
            value = namespace.get(name)
            if isinstance(value, ModuleType):
                if id(vars(value)) not in entered and value.__name__.partition(".")[0] in LIBRARIES:
                    self._visit_namespace(vars(value), names, entered)
            elif tables := internals.attention_tables(value):
                for table in tables:
                    self._visit_entry(table, "sdpa", internals.SDPA_MODULE, 'The attention function "sdpa"')
            elif callable(value) and not isinstance(value, type):
                self._visit_entry(namespace, name, module_name, name)

    def _visit_entry(self, table: dict[str, Any], name: str, module_name: str, label: str) -> None:
        self._entries[id(table), name] = table
        function: Callable[..., Any] | None = table.get(name)
        if function is not None:  # Only a library's own imports are known. Other code may import anything.
            self._visit(function, label, module_name, check=module_name.partition(".")[0] in LIBRARIES)


class KnownCode:
    """Caches one model's `StockCode`, which takes a millisecond to make and is the same for most layers."""

    def __init__(self) -> None:
        self._by_classes: dict[tuple[type, ...], StockCode] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return KnownCode, ()

    def of(self, modules: list[nn.Module]) -> StockCode:
        classes = tuple(map(type, modules))
        code = self._by_classes.get(classes)
        if code is None or not code.snapshot.unchanged():
            code = self._by_classes[classes] = StockCode(modules)
        return code
