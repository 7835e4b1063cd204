"""OpenAI's messages, in the form that a chat template takes."""

import hashlib
import json
from typing import Any

from PIL import Image
from pydantic_core import from_json

from ..errors import ApiError
from .dialects import CALL_TAGS
from .fields import Message, ToolCall

Json = dict[str, Any]


def _url_field(message: int, part: int) -> str:
    return f"messages[{message}].content[{part}].image_url"


def image_urls(messages: list[Message]) -> dict[str, str]:
    return {
        _url_field(number, place): part.image_url.url
        for number, message in enumerate(messages)
        for place, part in enumerate(message.content or ())
        if part.type == "image_url" and part.image_url
    }


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _parts(message: Message, number: int, images: dict[str, Image.Image]) -> list[Json]:
    if message.content is None and message.role != "assistant":
        raise ApiError(f"'messages[{number}].content' is required.", f"messages[{number}].content")
    parts = []
    for place, part in enumerate(message.content or ()):
        if (value := getattr(part, part.type)) is None:
            param = f"messages[{number}].content[{place}].{part.type}"
            raise ApiError(f"'{param}' is required.", param)
        is_image = part.type == "image_url"
        parts.append({"type": "image", "image": images[_url_field(number, place)]} if is_image else _text_part(value))
    return parts


def _short_id(given: str) -> str:
    """Templates use ids only to pair a result with its call, and Mistral's insists on nine letters or digits."""
    return hashlib.sha256(given.encode()).hexdigest()[:9]


def _call(call: ToolCall, param: str) -> Json:
    try:
        arguments = from_json(call.function.arguments or "{}", allow_inf_nan=False)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise ApiError(f"'{param}' must hold a JSON object.", param)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _short_id(call.id), "type": "function", "function": function}


def template_messages(messages: list[Message], images: dict[str, Image.Image]) -> list[Json]:
    """Each content is a list of parts."""
    converted, called = [], {call.id: call.function.name for message in messages for call in message.tool_calls}
    for number, message in enumerate(messages):
        own: Json = {
            "role": "system" if message.role == "developer" else message.role,
            "content": _parts(message, number, images),
            "name": message.name or called.get(message.tool_call_id if message.role == "tool" else "\0"),
            "reasoning_content": message.reasoning_content or message.reasoning,
            "tool_call_id": _short_id(message.tool_call_id) if message.role == "tool" else None,
            "tool_calls": [
                _call(call, f"messages[{number}].tool_calls[{place}].function.arguments")
                for place, call in enumerate(message.tool_calls)
            ],
        }
        converted.append({name: value for name, value in own.items() if value or name == "content"})
    return converted


def _description(tools: list[Json]) -> str:
    functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = '{"name": "NAME OF THE FUNCTION", "arguments": {"PARAMETER": "VALUE"}}'
    return (
        f"You have these functions:\n{functions}\n\n"
        f"If one of them helps you to answer, call it like this:\n{CALL_TAGS[0]}\n{example}\n{CALL_TAGS[1]}\n"
    )


def with_tools_in_words(messages: list[Json], tools: list[Json]) -> list[Json]:
    """For a template that knows no tools, writes them, their calls and their results into plain messages."""
    plain: list[Json] = []
    follows_result = False
    for message in messages:
        role, parts = message["role"], list(message["content"])
        for call in message.get("tool_calls", ()):
            parts.append(_text_part(f"\n{json.dumps(call['function'], ensure_ascii=False)}\n".join(CALL_TAGS)))
        if role == "tool":
            parts = [_text_part("<tool_response>"), *parts, _text_part("</tool_response>")]
        if follows_result and role in ("tool", "user"):  # Some templates insist that the roles alternate.
            plain[-1]["content"] += parts
        else:
            kept = {name: value for name, value in message.items() if not name.startswith("tool_")}
            plain.append(kept | {"role": "user" if role == "tool" else role, "content": parts})
        follows_result = role == "tool"
    if tools:
        plain[0]["content"].insert(0, _text_part(_description(tools)))
    return plain


def with_joined_texts(messages: list[Json], keeps_parts: bool) -> list[Json]:
    """Joins neighbouring texts by line breaks. Side by side, two halves could spell a special token."""
    joined = []
    for message in messages:
        runs: list[Json | list[str]] = []
        for part in message["content"]:
            if part["type"] != "text":
                runs.append(part)
            elif runs and isinstance(runs[-1], list):
                runs[-1].append(part["text"])
            else:
                runs.append([part["text"]])
        parts = [_text_part("\n".join(run)) if isinstance(run, list) else run for run in runs or [[""]]]
        joined.append(message | {"content": parts if keeps_parts else parts[0]["text"]})
    return joined
