"""The JSON schemas of a request: their limits, and the form in which they are enforced."""

import json
from collections.abc import Iterator
from typing import Any

from .. import limits
from ..errors import ApiError

Schema = dict[str, Any]
ANY_OBJECT = {"type": "object"}
_LARGEST = 2**53 - 1  # llguidance holds numbers as doubles.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_BRANCHES = ("allOf", "anyOf", "oneOf")
_MOST_REFERENCES = 32


def check_size(schema: Schema, param: str) -> int:
    """Returns its bytes. llguidance follows references by recursion, which only the count of objects bounds."""
    if (size := len(json.dumps(schema, ensure_ascii=False).encode())) > limits.SCHEMA_BYTES:
        raise ApiError(f"The schema in '{param}' is larger than the limit of {limits.SCHEMA_BYTES >> 10} KiB.", param)
    level: list[Any] = [schema]
    objects = 0
    for _ in range(limits.SCHEMA_DEPTH):
        objects += sum(isinstance(each, dict) for each in level)
        below = (value for each in level for value in (each.values() if isinstance(each, dict) else each))
        level = [value for value in below if isinstance(value, dict | list)]
    if level:
        raise ApiError(f"The schema in '{param}' is nested deeper than the limit of {limits.SCHEMA_DEPTH}.", param)
    if objects > limits.SCHEMA_OBJECTS:
        raise ApiError(f"The schema in '{param}' has more than the limit of {limits.SCHEMA_OBJECTS} objects.", param)
    return size


def _values(value: Any) -> Iterator[Any]:
    yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _values(each)


def _combines(schema: Schema) -> bool:
    """Whether an object's keys are judged by several schemas at once."""
    return bool(schema.keys() & {"allOf", "oneOf"} or ("properties" in schema and schema.keys() & {"$ref", "anyOf"}))


def narrowed(schema: Schema, param: str) -> Schema:
    """A schema that suits llguidance and a model better, and accepts nothing that the given one would not."""
    closes = not any(_combines(each) for each in _values(schema) if isinstance(each, dict))

    def narrow(given: Any) -> Any:
        if not isinstance(given, dict):
            return list(map(narrow, given)) if isinstance(given, list) else given
        own = dict(given)
        for name, value in given.items():
            if name in ("items", "prefixItems", "additionalProperties", *_BRANCHES):
                own[name] = narrow(value)
            elif name in ("properties", "$defs", "definitions") and isinstance(value, dict):
                own[name] = {key: narrow(each) for key, each in value.items()}
            elif name in ("minimum", "maximum") and isinstance(value, int | float):
                own[name] = max(value, -_LARGEST) if name == "minimum" else min(value, _LARGEST)
            elif (name == "format" and value not in _FORMATS) or (name, value) == ("propertyNames", {"type": "string"}):
                del own[name]  # It rules nothing out.
        numbers = _values([own.get(name) for name in ("const", "enum", "minimum", "maximum")])
        if any(type(each) is int and abs(each) > _LARGEST for each in numbers):
            raise ApiError(f"The schema in '{param}' cannot be enforced: it has an integer beyond {_LARGEST}.", param)
        listed, required = own.get("properties"), own.get("required", [])
        is_open_ended = own.keys() & {"patternProperties", "minProperties"}
        if closes and isinstance(listed, dict) and isinstance(required, list) and not is_open_ended:
            # A model would go on inventing keys.
            own.setdefault("additionalProperties", not set(map(str, required)) <= listed.keys())
        return own

    return narrow(schema)


def types_of(schema: Any, root: Schema) -> list[str]:
    """The JSON types that a part of a schema mentions, also through references and listed values."""
    types, left = list[Any](), [schema]
    for _ in range(_MOST_REFERENCES):
        if not left:
            break
        if not isinstance(own := left.pop(0), dict):
            continue
        values = [*_listed(own.get("enum", [])), *([own["const"]] if "const" in own else [])]
        types += _listed(own["type"]) if "type" in own else [_TYPES.get(type(each), "null") for each in values]
        left += [each for name in _BRANCHES for each in _listed(own.get(name, []))]
        if isinstance(reference := own.get("$ref"), str):
            target: Any = root
            for key in reference.split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            left.append(target)
    return list(dict.fromkeys(each for each in types if isinstance(each, str)))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
