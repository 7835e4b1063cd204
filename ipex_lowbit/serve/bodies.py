"""Reads a request's body into its fields. Any field that a route does not know is refused by its name."""

import codecs
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from . import limits
from .errors import ApiError

Parsed = TypeVar("Parsed", bound=BaseModel)


class Fields(BaseModel):
    """A field that is null counts as left out."""

    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        present = {name: value for name, value in given.items() if value is not None}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        unknown = [name for name in present if name not in known]
        for name in unknown[1:]:  # Only the first is reported, and an error for each could fill the memory.
            del present[name]
        return present


class Body(Fields):
    model: str | None = None
    user: str | None = None


def only(*allowed: Any) -> Any:
    """The type of a field of which the server can honour no values but these."""

    def check(value: Any) -> Any:
        if value not in allowed:
            raise ValueError(f"this server supports only {' or '.join(map(repr, allowed))}")
        return value

    return BeforeValidator(check)


def _as_list_of_texts(given: Any) -> list[str] | list[list[int]]:
    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and all(type(each) is int for each in value)

    texts = [given] if isinstance(given, str) or (given and is_ids(given)) else given
    if isinstance(texts, list) and (all(isinstance(each, str) for each in texts) or all(map(is_ids, texts))):
        return texts
    raise ValueError("it must be a string, a list of token ids, or a list of either")


Texts = Annotated[list[Any], BeforeValidator(_as_list_of_texts)]


def validated(kind: type[Parsed], given: Any, strict: bool = True) -> Parsed:
    try:
        return kind.model_validate(given, strict=strict)
    except ValidationError as errors:
        error = errors.errors(include_input=False, include_url=False)[0]
    name = "".join(f"[{each}]" if isinstance(each, int) else f".{each}" for each in error["loc"]).removeprefix(".")
    if error["type"] == "extra_forbidden":
        raise ApiError(f"The parameter '{name}' is not supported.", name, code="unsupported_parameter")
    if error["type"] == "missing":
        raise ApiError(f"The parameter '{name}' is required.", name, code="missing_required_parameter")
    reason = error["msg"].removeprefix("Value error, ")
    raise ApiError(f"Invalid {repr(name) if name else 'body'}: {reason}.", name or None, code="invalid_value")


def parse_json(kind: type[Parsed], body: bytes) -> Parsed:
    if len(body) > limits.JSON_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > limits.JSON_VALUES:
        message = f"The body has more than the limit of {limits.JSON_VALUES:,} commas and opening brackets."
        raise ApiError(message, status=413, code="request_too_large")
    try:
        given = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON in UTF-8: {error}.", code="invalid_json") from None
    return validated(kind, given)
