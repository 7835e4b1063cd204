"""The tools of a request, and what counts as a call of one."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from .. import limits
from ..errors import ApiError
from ..text.grammars import Grammar, Grammars
from ..text.schemas import ANY_OBJECT, Schema, check_size, types_of
from .fields import ChatBody

_CALL_HEAD = 120  # A call names its tool within this many characters.
_NAME_IN_A_CALL = re.compile(r"(?:(?<=[\"'=\[\]])|(?<=call:))[\w.:-]+")


class Call(NamedTuple):
    name: str
    arguments: str  # As JSON.


class Tools:
    """All but its attributes is for the thread that prepares requests."""

    def __init__(self, body: ChatBody, grammars: Grammars) -> None:
        self._grammars, self._strict, choice = grammars, dict[str, Grammar](), body.tool_choice
        self.schemas: dict[str, Schema] = {}
        size = 0
        for number, function in enumerate(tool.function for tool in body.tools):
            if function.name in self.schemas:
                raise ApiError(f"Two of the 'tools' have the name {function.name!r}.", "tools")
            size += check_size(function.parameters, param := f"tools[{number}].function.parameters")
            if size > limits.TOOL_SCHEMA_BYTES:
                raise ApiError(
                    f"The schemas of 'tools' pass the limit of {limits.TOOL_SCHEMA_BYTES >> 10} KiB.", "tools"
                )
            self.schemas[function.name] = schema = ANY_OBJECT | function.parameters
            if schema["type"] != "object":
                raise ApiError(f"'{param}' must have the type 'object'.", param)
            if function.strict:
                self._strict[function.name] = grammars.for_schema(schema, param)
        self.are_required = choice.type in ("required", "function")
        if choice.type == "function":
            name = choice.function.name if choice.function else None
            self.schemas = {each: schema for each, schema in self.schemas.items() if each == name}
        if self.are_required and not self.schemas:
            raise ApiError("'tool_choice' asks for a tool that is not among the 'tools'.", "tool_choice")
        if choice.type == "none":
            self.schemas = {}
        self.for_template = [
            {"type": "function", "function": tool.function.model_dump(exclude={"strict"})}
            for tool in (body.tools if self.schemas else ())
        ]

    def calls_in(self, parsed: Any) -> list[Call] | None:
        """Takes what a parser found between a call's tags. Returns None unless all of it is valid."""
        calls = []
        try:
            for each in parsed if isinstance(parsed, list) else [parsed]:
                function = each.get("function", each)
                name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
                if name not in self.schemas or not isinstance(arguments, dict):
                    return None
                spelled = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                spelled.encode()  # This refuses half of a surrogate pair.
                if name in self._strict and not self._grammars.accepts(self._strict[name], spelled):
                    return None
                calls.append(Call(name, spelled))
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            return None
        return calls

    def named_in(self, text: str) -> str | None:
        """The tool whose name stands where a call would have it."""
        found = (each[0] for each in _NAME_IN_A_CALL.finditer(text[:_CALL_HEAD]))
        return next((name for word in found if (name := word.removeprefix("functions.")) in self.schemas), None)

    def for_parser(self) -> list[dict[str, Any]]:
        """Some spellings have only strings, which the parser casts if a parameter's type stands right there."""
        tools = []
        for name, schema in self.schemas.items():
            listed = properties if isinstance(properties := schema.get("properties"), dict) else {}
            typed = {key: {"type": types_of(each, schema)} for key, each in listed.items()}
            tools.append({"name": name, "parameters": {"properties": typed}})
        return tools

    def grammar(self, names: Collection[str]) -> Grammar:
        """Holds the model to one call. A tool that is not strict takes any arguments if its schema is too much."""
        try:
            return self._grammars.for_calls({name: self.schemas[name] for name in names})
        except ApiError:
            return self._grammars.for_calls({name: self._enforceable(self.schemas[name]) for name in names})

    def _enforceable(self, schema: Schema) -> Schema:
        try:
            self._grammars.for_schema(schema, "tools")
        except ApiError:
            return ANY_OBJECT
        return schema
