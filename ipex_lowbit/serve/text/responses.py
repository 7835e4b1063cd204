"""The envelope around a request's choices, as one JSON object or as a stream of chunks."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

from ..events import EventStream, SendEvent
from .fields import GenerationBody
from .model import Usage

Json = dict[str, Any]
# It makes one choice. If it is given a function to send them with, it sends its parts and returns nothing of use.
Choice = Callable[[SendEvent | None], Awaitable[Json]]


def json_response(value: Json) -> Response:
    return Response(to_json(value), media_type="application/json")


def envelope(prefix: str, kind: str, model_name: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model_name}


def _usage(usages: Sequence[Usage], choices_per_prompt: int) -> Json:
    prompts = usages[::choices_per_prompt]
    prompt, new = sum(each.prompt_tokens for each in prompts), sum(each.completion_tokens for each in usages)
    cached = sum(min(each.cached_tokens, each.prompt_tokens) for each in prompts)
    totals = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
    return totals | {"prompt_tokens_details": {"cached_tokens": cached}}


async def _run_all(choices: Sequence[Choice], send: SendEvent | None) -> list[Json]:
    async def run(choice: Choice) -> Json:
        return await choice(send)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(run(choice)) for choice in choices]
    return [task.result() for task in tasks]


async def respond(head: Json, body: GenerationBody, choices: Sequence[Choice], usages: Sequence[Usage]) -> Response:
    if not body.stream:
        return json_response(head | {"choices": await _run_all(choices, None), "usage": _usage(usages, body.n)})

    async def produce(send: SendEvent) -> None:
        no_usage = {"usage": None} if body.stream_options.include_usage else {}
        await _run_all(choices, lambda part: send(head | {"choices": [part]} | no_usage))
        if body.stream_options.include_usage:
            await send(head | {"choices": [], "usage": _usage(usages, body.n)})

    return EventStream(produce)
