"""`/v1/completions`."""

from functools import partial
from itertools import product
from typing import Annotated, Any

from starlette.responses import Response

from . import limits
from .bodies import Texts, only
from .context import ids_of
from .errors import ApiError
from .events import SendEvent
from .text.fields import GenerationBody, TopLogprobs
from .text.generation import Logprob, Piece, Prompt, TextTask
from .text.model import TextModel, Usage
from .text.responses import Json, envelope, respond

_DEFAULT_TOKENS = 16


class CompletionBody(GenerationBody):
    prompt: Texts
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: Annotated[Any, only("")] = ""


def _token_text(logprob: Logprob) -> str:
    try:
        return logprob.data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.data)


def _choice(index: int, pieces: list[Piece], offset: int, has_logprobs: bool) -> Json:
    logprobs: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
    for logprob in (piece.logprob for piece in pieces if piece.logprob):
        top = {_token_text(each): each.value for each in (*logprob.alternatives, logprob)}
        for values, value in zip(logprobs.values(), (_token_text(logprob), logprob.value, top, offset), strict=True):
            values.append(value)
        offset += _characters(logprob)
    return {
        "index": index,
        "text": "".join(piece.text for piece in pieces),
        "logprobs": logprobs if has_logprobs else None,
        "finish_reason": pieces[-1].finish_reason,
    }


def _characters(logprob: Logprob) -> int:
    """How many characters begin in a token."""
    return sum(byte & 0xC0 != 0x80 for byte in logprob.data)


class CompletionRoute:
    def __init__(self, text_model: TextModel, model_name: str) -> None:
        self.text_model, self.model_name = text_model, model_name

    def _prepare(self, body: CompletionBody) -> list[tuple[str, TextTask]]:
        """Returns each choice's task, with the text of its prompt."""
        text_model = self.text_model
        if not 1 <= len(body.prompt) * body.n <= limits.CHOICES:
            raise ApiError(f"The number of prompts times 'n' must be from 1 to {limits.CHOICES}.", "prompt")
        if body.best_of not in (None, body.n):
            raise ApiError("'best_of' is not supported, unless it equals 'n'.", "best_of")
        if body.echo and body.logprobs is not None:
            raise ApiError("'echo' is not supported with 'logprobs': a prompt's tokens are not scored.", "echo")
        text_model.sampling.check(body)
        prompts = []
        for given in body.prompt:
            ids = ids_of(given, text_model.prompter, text_model.vocabulary_size, text_model.context, "prompt")
            room = text_model.room_after(ids, body.max_tokens, "prompt", "max_tokens")
            text = given if isinstance(given, str) else text_model.tokenizer.decode(given)
            prompts.append((text, Prompt(ids), body.max_tokens or min(room, _DEFAULT_TOKENS)))
        options = {"starts_text": text_model.model.config.is_encoder_decoder, "is_read_at_once": body.stream}
        return [
            (text, TextTask(prompt, body, choice, most, body.logprobs, **options))
            for (text, prompt, most), choice in product(prompts, range(body.n))
        ]

    async def _choose(
        self, index: int, text: str, task: TextTask, usage: Usage, echo: bool, send: SendEvent | None
    ) -> Json:
        pieces, offset = [Piece(-1, text, None, None)] if echo else [], len(text)
        with self.text_model.generating(task, usage) as new_pieces:
            async for piece in new_pieces:
                pieces.append(piece)
                if send and (piece.text or piece.finish_reason):
                    await send(_choice(index, pieces, offset, task.top_logprobs is not None))
                    offset += sum(_characters(each.logprob) for each in pieces if each.logprob)
                    pieces = []
        return {} if send else _choice(index, pieces, offset, task.top_logprobs is not None)

    async def __call__(self, body: CompletionBody) -> Response:
        tasks = await self.text_model.worker.prepare(self._prepare, body)
        usages = [Usage(len(task.prompt.ids)) for _, task in tasks]
        choices = [
            partial(self._choose, index, text, task, usages[index], body.echo)
            for index, (text, task) in enumerate(tasks)
        ]
        return await respond(envelope("cmpl", "text_completion", self.model_name), body, choices, usages)
