"""`/v1/embeddings`."""

import base64
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from starlette.responses import Response
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..prompts import Prompter
from . import limits
from .bodies import Body, Texts
from .context import chosen_context, ids_of, model_context
from .errors import ApiError, too_long
from .metrics import Metrics
from .options import Options
from .pooling import Pooling
from .text.responses import json_response
from .worker import Worker

_TOKENS_PER_BATCH = 4096  # Other requests get their turn between the batches.


class EmbeddingBody(Body):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None


def _positions(model: Any, tokenizer: Any) -> int:
    """RoBERTa's positions begin after its padding token's id."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return model_context(model, tokenizer) - (0 if padding is None else padding + 1)


def _batches(texts: list[list[int]]) -> list[list[int]]:
    """The texts' numbers, in groups of like length."""
    batches: list[list[int]] = []
    for number in sorted(range(len(texts)), key=lambda number: -len(texts[number])):
        if not batches or (len(batches[-1]) + 1) * len(texts[batches[-1][0]]) > _TOKENS_PER_BATCH:
            batches.append([])
        batches[-1].append(number)
    return batches


class EmbeddingRoute:
    def __init__(
        self, model: Any, prompter: Prompter, pooling: Pooling, options: Options, worker: Worker, metrics: Metrics
    ) -> None:
        self.model, self.prompter, self.pooling, tokenizer = model.base_model, prompter, pooling, prompter.tokenizer
        self.model_name, self.worker, self.metrics = options.model_name, worker, metrics
        most = _positions(self.model, tokenizer)
        usual = min(most, pooling.trained_length or tokenizer.model_max_length)
        self.context = chosen_context(options.context or usual, most, "the model")
        self.vocabulary, self.padding = len(self.model.get_input_embeddings().weight), tokenizer.pad_token_id or 0
        self.width = len(self._embed([[self.vocabulary // 2]])[0])

    def _ids(self, body: EmbeddingBody) -> list[list[int]]:
        if not 1 <= len(body.input) <= limits.EMBEDDING_INPUTS:
            raise ApiError(f"'input' must have from 1 to {limits.EMBEDDING_INPUTS} texts.", "input")
        if (body.dimensions or 0) > self.width:
            raise ApiError(f"'dimensions' is {body.dimensions}, and this model has {self.width}.", "dimensions")
        texts, tokens = [], 0
        for number, text in enumerate(body.input):
            if text and isinstance(text, str):
                text = self.pooling.prefix + text
                text = text.lower() if self.pooling.lowers_case else text
            texts.append(ids_of(text, self.prompter, self.vocabulary, self.context, f"input[{number}]"))
            if (tokens := tokens + len(texts[-1])) > limits.EMBEDDING_TOKENS:
                raise too_long(f"'input' has more than the limit of {limits.EMBEDDING_TOKENS:,} tokens.", "input")
        return texts

    @torch.no_grad()
    def _embed(self, texts: list[list[int]]) -> list[Tensor]:
        ids = pad_sequence(list(map(torch.tensor, texts)), True, self.padding)
        mask = torch.arange(ids.shape[1]) < torch.tensor(list(map(len, texts)))[:, None]
        output = self.model(input_ids=ids.to(self.model.device), attention_mask=mask.long().to(self.model.device))
        states = output.last_hidden_state.float().cpu()
        return [self.pooling(row[: len(text)]) for row, text in zip(states, texts, strict=True)]

    def _response(self, body: EmbeddingBody, vectors: dict[int, Tensor], tokens: int) -> Response:
        data = []
        for index in range(len(vectors)):
            unit = F.normalize(vectors[index][: body.dimensions], dim=0).numpy().astype("<f4")
            shown = base64.b64encode(unit.tobytes()).decode() if body.encoding_format == "base64" else unit.tolist()
            data.append({"object": "embedding", "index": index, "embedding": shown})
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response({"object": "list", "data": data, "model": self.model_name, "usage": usage})

    async def __call__(self, body: EmbeddingBody) -> Response:
        texts, vectors = await self.worker.prepare(self._ids, body), dict[int, Tensor]()
        for batch in _batches(texts):
            vectors |= zip(batch, await self.worker.run(self._embed, [texts[each] for each in batch]), strict=True)
        self.metrics.prompt_tokens.inc(tokens := sum(map(len, texts)))
        return await self.worker.prepare(self._response, body, vectors, tokens)
