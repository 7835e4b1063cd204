"""The life of every request: its admission, its body, its cancellation, and its error if it has one."""

import asyncio
import logging
import time

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from . import limits
from .access import Access
from .errors import ApiError
from .events import MEDIA_TYPE, event
from .metrics import Metrics

Tasks = set[asyncio.Task[None]]
_DISCONNECTED = 499
_log = logging.getLogger(__name__)


class _Disconnected(Exception): ...


class _Exchange:
    """One request and its answer."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self.from_client, self._to_client = scope, receive, send
        self.chunks: list[bytes] = []
        self.size = self.status = 0
        self._is_stream = self.is_answered = False

    async def receive(self) -> Message:
        """Gives the routes the body that was read. They need not look for a disconnect, since it cancels them."""
        if not self.chunks:
            await asyncio.Event().wait()
        body, self.chunks = b"".join(self.chunks), []
        return {"type": "http.request", "body": body}

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, self._is_stream = message["status"], (b"content-type", MEDIA_TYPE) in message["headers"]
        elif not message.get("more_body"):
            self.is_answered = True
        await self._to_client(message)

    async def fail(self, error: ApiError) -> None:
        if not self.status:
            await JSONResponse(error.body(), error.status, error.headers)(self.scope, self.receive, self.send)
        elif self._is_stream and not self.is_answered:
            self.status = error.status
            await self.send(event(to_json(error.body()), is_last=True))


def _busy(cause: str) -> ApiError:
    return ApiError(f"The server is busy: {cause}. Try again later.", status=429, code="queue_full")


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        message = f"The body is larger than the limit of {limits.BODY_BYTES >> 20} MiB."
        raise ApiError(message, status=413, code="request_too_large")


class Gate:
    """The middleware around the routes. A request whose task is cancelled is told that the server shuts down."""

    def __init__(self, app: ASGIApp, access: Access, places: int, metrics: Metrics, tasks: Tasks) -> None:
        self.routes, self.access, self.places, self.metrics, self._tasks = app, access, places, metrics, tasks
        self._open = self._bytes = 0
        metrics.open_requests.set_function(lambda: self._open)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, start = _Exchange(scope, receive, send), time.perf_counter()
        self._tasks.add(task := asyncio.create_task(self._serve(exchange)))
        try:
            await task
        except _Disconnected:
            exchange.status = _DISCONNECTED
        except asyncio.CancelledError:
            await exchange.fail(ApiError("The server is shutting down.", status=503, code="shutting_down"))
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not isinstance(error, ApiError):
                _log.error("A request to %r failed.", scope["path"], exc_info=error)
                error = ApiError(f"The server failed: {type(error).__name__}: {error}", status=500)
            await exchange.fail(error)
        finally:
            self._tasks.remove(task)
            self._bytes -= exchange.size
            del task  # An error's traceback holds this frame, and the task holds the error.
        route = getattr(scope.get("route"), "path", "other")
        self.metrics.requests.labels(route, exchange.status).inc()
        self.metrics.request_seconds.labels(route).observe(time.perf_counter() - start)

    async def _serve(self, exchange: _Exchange) -> None:
        headers, takes_place = Headers(scope=exchange.scope), exchange.scope["method"] == "POST"
        self.access.check(headers, needs_key=exchange.scope["path"] != "/health")
        _check_size(int(headers.get("content-length", 0)))
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError("The body may not be compressed: leave out Content-Encoding.", status=415)
        await self._read_body(exchange)
        if takes_place and self._open >= self.places:
            raise _busy(f"its queue is full, with {self._open} requests that run or wait")
        self._open += takes_place
        try:
            await self._answer(exchange)
        finally:
            self._open -= takes_place

    async def _read_body(self, exchange: _Exchange) -> None:
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                while (message := await exchange.from_client())["type"] == "http.request":
                    exchange.chunks.append(chunk := message.get("body", b""))
                    exchange.size += len(chunk)
                    self._bytes += len(chunk)
                    _check_size(exchange.size)
                    if chunk and self._bytes > limits.BYTES_IN_FLIGHT:
                        raise _busy(f"the open requests hold more than {limits.BYTES_IN_FLIGHT >> 20} MiB")
                    if not message.get("more_body"):
                        return
        except TimeoutError:
            raise ApiError(f"The body did not arrive within {limits.BODY_SECONDS} seconds.", status=408) from None
        raise _Disconnected

    async def _answer(self, exchange: _Exchange) -> None:
        own_task, has_left = asyncio.current_task(), False

        async def cancel_on_disconnect() -> None:
            nonlocal has_left
            await exchange.from_client()  # After the body, the only message is the disconnect.
            if own_task and not exchange.is_answered:
                has_left = own_task.cancel()

        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            await self.routes(exchange.scope, exchange.receive, exchange.send)
        except asyncio.CancelledError:
            if not has_left:
                raise
        finally:
            watcher.cancel()
        if has_left:
            raise _Disconnected
