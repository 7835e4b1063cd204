"""Server-sent events."""

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

SendEvent = Callable[[dict[str, Any]], Awaitable[None]]
MEDIA_TYPE = b"text/event-stream; charset=utf-8"


def event(data: bytes, is_last: bool = False) -> Message:
    return {"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": not is_last}


class EventStream(Response):
    """Runs `produce` in the request's own task, so that a disconnect cancels it wherever it waits."""

    def __init__(self, produce: Callable[[SendEvent], Awaitable[None]]) -> None:
        super().__init__()
        self.produce = produce

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", MEDIA_TYPE), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self.produce(lambda data: send(event(to_json(data))))
        await send(event(b"[DONE]", is_last=True))
