"""`response_format` holds even a model with random weights to its schema."""

import json
from typing import Literal

import openai
import pydantic
import pytest
from servers import HELLO


class Place(pydantic.BaseModel):
    code: str = pydantic.Field(pattern="^[A-Z]{3}$")
    floor: int = pydantic.Field(ge=1, le=40)


class Trip(pydantic.BaseModel):
    by: Literal["train", "boat", "自行车"]
    stops: list[Place] = pydantic.Field(min_length=1, max_length=3)
    paid: bool | None


def under(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}}


def test_every_choice_follows_the_schema(server):
    answer = server.client.chat.completions.parse(
        model=server.name, messages=HELLO, response_format=Trip, n=8, temperature=2, seed=0
    )
    assert all(isinstance(each.message.parsed, Trip) and each.finish_reason == "stop" for each in answer.choices)
    assert len({each.message.content for each in answer.choices}) == 8


def test_json_object(server):
    server.script = ['{"a": [1, {"b": "é"}]} and more', "Sure!"]
    options = {"response_format": {"type": "json_object"}, "max_tokens": 40}
    assert server.chat(**options).choices[0].message.content == '{"a": [1, {"b": "é"}]}'
    assert server.chat(**options).choices[0].message.content.startswith("{")


@pytest.mark.parametrize(
    ("extras", "keys"),
    [
        ({}, ["a"]),
        ({"additionalProperties": True}, ["a", "b"]),
        ({"required": ["a", "b"]}, ["a", "b"]),
        ({"allOf": [{"properties": {"b": {"const": 2}}}]}, ["a", "b"]),
    ],
)
def test_keys_that_the_schema_does_not_mention_are_left_out(server, extras, keys):
    server.script = ['{"a": 1, "b": 2}']
    schema = {"type": "object", "properties": {"a": {"const": 1}}} | extras
    assert list(json.loads(server.chat(**under(schema)).choices[0].message.content)) == keys


def test_keywords_that_rule_nothing_out(server):
    server.script = ['{"a": "b", "c": {"d": 7}}']
    numbers = {"propertyNames": {"type": "string"}, "additionalProperties": {"minimum": -(2**63), "maximum": 1e308}}
    schema = {"properties": {"a": {"type": "string", "format": "path"}, "c": numbers}}
    assert json.loads(server.chat(**under(schema)).choices[0].message.content) == {"a": "b", "c": {"d": 7}}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def references(count):
    return {"$ref": "#/a/0", "a": [*({"items": {"$ref": f"#/a/{number + 1}"}} for number in range(count)), {}]}


def test_the_costliest_schemas_within_the_limits_are_followed(server):
    server.script = ["[[7]]"]
    assert server.chat(**under(references(499))).choices[0].message.content == "[[7]]"
    endless = {"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}
    assert server.chat(**under(endless), max_tokens=4).choices[0].message.content == '"aaa'


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (nested(40), "nested deeper"),
        ({"enum": [f"word {number}" for number in range(9000)]}, "64 KiB"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"const": 12345678901234567891}, "an integer beyond"),
        ({"type": "whole"}, "whole"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be enforced"),
        ({"type": "string", "pattern": "(" * 5000}, "cannot be enforced"),
        ({"properties": 5, "required": 7}, "cannot be enforced"),
        (references(500), "1000 objects"),
    ],
    ids=range(12),
)
def test_a_schema_that_cannot_be_enforced_is_refused(server, schema, cause):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        server.chat(**under(schema), stream=True)
    assert refusal.value.param == "response_format"
