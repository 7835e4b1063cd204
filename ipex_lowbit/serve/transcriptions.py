"""`/v1/audio/transcriptions`."""

import asyncio
import contextlib
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.datastructures import FormData, UploadFile
from starlette.responses import PlainTextResponse, Response

from ..speech import Transcript, read_audio, transcribe
from . import limits
from .bodies import Body, only, validated
from .errors import Abandoned, ApiError
from .text.responses import json_response
from .worker import Worker

_DECODED_AT_ONCE = 2  # One recording is transcribed while the next is decoded. The others wait as small files.


class TranscriptionBody(Body):
    language: Annotated[str, Field(max_length=64)] = ""
    prompt: Annotated[str, Field(max_length=8192)] = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, Field(ge=0, le=1)] = 0
    timestamp_granularities: Annotated[Any, only("segment")] = None
    stream: Annotated[Any, only("false", "False")] = None


@contextlib.contextmanager
def _blaming(usual: str, *others: str) -> Iterator[None]:
    """Turns a `ValueError` into the refusal of a field: one of the others if it names that."""
    try:
        yield
    except ValueError as error:
        param = next((name for name in others if name in str(error)), usual)
        raise ApiError(f"Invalid '{param}': {error}.", param) from None


def parse_form(form: FormData) -> tuple[TranscriptionBody, UploadFile]:
    file = form.get("file")
    if not isinstance(file, UploadFile):
        raise ApiError("'file' is required, as a file in a multipart/form-data body.", "file")
    fields: dict[str, Any] = {name.removesuffix("[]"): form[name] for name in form if name != "file"}
    if others := set(form.getlist("timestamp_granularities[]")) - {"segment"}:
        fields["timestamp_granularities"] = others.pop()
    return validated(TranscriptionBody, fields, strict=False), file


def _response(transcript: Transcript, kind: str) -> Response:
    if kind in ("text", "srt", "vtt"):
        return PlainTextResponse(f"{transcript.text}\n" if kind == "text" else getattr(transcript, kind)())
    result = {"text": transcript.text, "usage": {"type": "duration", "seconds": math.ceil(transcript.duration)}}
    if kind == "json":
        return json_response(result)
    segments = [
        {"id": number, "start": each.start, "end": each.end, "text": each.text}
        for number, each in enumerate(transcript.segments)
    ]
    details = {"task": "transcribe", "language": transcript.language, "duration": transcript.duration}
    return json_response(result | details | {"segments": segments})


class TranscriptionRoute:
    def __init__(self, model: Any, processor: Any, worker: Worker) -> None:
        self.model, self.processor, self.worker = model, processor, worker
        self._places = asyncio.Semaphore(_DECODED_AT_ONCE)

    async def __call__(self, body: TranscriptionBody, file: UploadFile) -> Response:
        is_wanted, has_times = True, body.response_format not in ("json", "text")

        def check() -> None:
            if not is_wanted:
                raise Abandoned

        rate = self.processor.feature_extractor.sampling_rate
        options = (body.language or None, body.prompt or None, body.temperature, has_times, check)
        try:
            async with self._places:
                with _blaming("file"):
                    samples = await self.worker.prepare(read_audio, file.file, rate, limits.AUDIO_SECONDS)
                with _blaming("prompt", "language"):
                    transcript = await self.worker.run(transcribe, self.model, self.processor, samples, *options)
        finally:
            is_wanted = False
        return _response(transcript, body.response_format)
