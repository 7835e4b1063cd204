"""OpenAI's messages, in the form that a chat template takes."""

import hashlib

from PIL import Image
from pydantic_core import from_json

from ..errors import ApiError
from ..text.responses import Json
from .fields import Message, ToolCall
from .reshaping import text_part


def _url_field(message: int, part: int) -> str:
    return f"messages[{message}].content[{part}].image_url"


def image_urls(messages: list[Message]) -> dict[str, str]:
    return {
        _url_field(number, place): part.image_url.url
        for number, message in enumerate(messages)
        for place, part in enumerate(message.content or ())
        if part.type == "image_url" and part.image_url
    }


def _parts(message: Message, number: int, images: dict[str, Image.Image]) -> list[Json]:
    if message.content is None and message.role != "assistant":
        raise ApiError(f"'messages[{number}].content' is required.", f"messages[{number}].content")
    parts = []
    for place, part in enumerate(message.content or ()):
        if (value := getattr(part, part.type)) is None:
            param = f"messages[{number}].content[{place}].{part.type}"
            raise ApiError(f"'{param}' is required.", param)
        is_image = part.type == "image_url"
        parts.append({"type": "image", "image": images[_url_field(number, place)]} if is_image else text_part(value))
    return parts


def _short_id(given: str) -> str:
    """Templates use ids only to pair a result with its call, and Mistral's insists on nine letters or digits."""
    return hashlib.sha256(given.encode()).hexdigest()[:9]


def _call(call: ToolCall) -> Json:
    """Clients send back even a call that was cut short, with the error that it gave them."""
    try:
        arguments = from_json(call.function.arguments or "{}", allow_inf_nan=False)
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        arguments = {"malformed": call.function.arguments}
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": _short_id(call.id), "type": "function", "function": function}


def template_messages(messages: list[Message], images: dict[str, Image.Image]) -> list[Json]:
    """Each content is a list of parts."""
    converted, called = [], {call.id: call.function.name for message in messages for call in message.tool_calls}
    for number, message in enumerate(messages):
        own: Json = {
            "role": "system" if message.role == "developer" else message.role,
            "content": _parts(message, number, images),
            "name": message.name or (called.get(message.tool_call_id) if message.role == "tool" else None),
            "reasoning_content": message.reasoning_content or message.reasoning,
            "tool_call_id": _short_id(message.tool_call_id) if message.role == "tool" else None,
            "tool_calls": list(map(_call, message.tool_calls)),
        }
        converted.append({name: value for name, value in own.items() if value or name == "content"})
    return converted
