"""The routes."""

import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Annotated, Any, NoReturn, TypeVar

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from .access import Access
from .bodies import Body, parse_json
from .chat import ChatBody
from .completions import CompletionBody
from .embeddings import EmbeddingBody
from .errors import ApiError
from .gate import Gate, Tasks
from .metrics import Metrics
from .options import Options
from .service import Service
from .transcriptions import parse_form

Parsed = TypeVar("Parsed", bound=Body)
Route = TypeVar("Route")


async def _held_until_sent() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as stack:
        yield stack


async def _in_our_shape(request: Request, error: Any) -> NoReturn:
    raise ApiError(f"{error.detail}: {request.method} {request.url.path}", status=error.status_code)


def create_app(service: Service, options: Options, metrics: Metrics, tasks: Tasks) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: _in_our_shape})
    name, access = options.model_name, Access(options)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "ipex-lowbit"}
    card |= {"max_model_len": service.context} if service.context else {}

    def check_name(asked: str | None) -> None:
        if asked and asked not in (name, name.rstrip("/").rpartition("/")[2]):
            message = f"The model {asked!r} does not exist: this server runs {name!r}. --model-name renames it."
            raise ApiError(message, "model", 404, "model_not_found")

    def suited(route: Route | None) -> Route:
        if route is None:
            raise ApiError(f"The model {name!r} does not suit this route. {service.advice}", "model", 404)
        return route

    async def read(request: Request, kind: type[Parsed]) -> Parsed:
        data = await request.body()
        # A small body takes less time to read than to hand to another thread.
        body = parse_json(kind, data) if len(data) < 1 << 16 else await service.worker.prepare(parse_json, kind, data)
        check_name(body.model)
        return body

    @app.post("/v1/chat/completions")
    async def chat(request: Request, held: Annotated[AsyncExitStack, Depends(_held_until_sent)]) -> Response:
        return await suited(service.chats)(await read(request, ChatBody), held)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await suited(service.completions)(await read(request, CompletionBody))

    @app.post("/v1/embeddings")
    async def embed(request: Request) -> Response:
        return await suited(service.embeddings)(await read(request, EmbeddingBody))

    @app.post("/v1/audio/transcriptions")
    async def transcribe(request: Request, held: Annotated[AsyncExitStack, Depends(_held_until_sent)]) -> Response:
        route = suited(service.transcriptions)
        try:
            form = await held.enter_async_context(request.form(max_files=1, max_fields=32))
        except (LookupError, ValueError) as error:
            raise ApiError(f"The body is not valid multipart/form-data: {error}") from None
        body, file = parse_form(form)
        check_name(body.model)
        return await route(body, file)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{asked:path}")
    async def model(asked: str) -> dict[str, Any]:
        check_name(asked)
        return card

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    places = options.max_running + options.max_queue
    app.add_middleware(Gate, access=access, places=places, metrics=metrics, tasks=tasks)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    return app
