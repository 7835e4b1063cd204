"""Checks a chat request, renders its prompt, and starts its choices."""

import asyncio
import json
from contextlib import AsyncExitStack
from functools import partial

from starlette.responses import Response

from ...hf.generation.stepwise import opening_of
from .. import limits
from ..context import check_characters, check_ids
from ..errors import ApiError
from ..events import SendEvent
from ..text.generation import Prompt, TextTask
from ..text.grammars import Grammar
from ..text.model import TextModel, Usage
from ..text.responses import Json, envelope, respond
from ..text.schemas import ANY_OBJECT, check_size
from .answer import Answer, PreparedChat
from .dialect import Dialect
from .fields import ChatBody
from .images import read_images
from .messages import image_urls, template_messages
from .template import ChatTemplate
from .tools import Tools


class ChatRoute:
    def __init__(self, text_model: TextModel, model_name: str) -> None:
        self.text_model, self.model_name = text_model, model_name
        self.template = ChatTemplate(text_model.prompter)
        self.dialect = Dialect(self.template)
        self._image_places = asyncio.Semaphore(limits.IMAGE_REQUESTS_AT_ONCE)

    def _prompt(self, body: ChatBody, tools: Tools, urls: dict[str, str]) -> Prompt:
        text_model, messages = self.text_model, template_messages(body.messages, read_images(urls))
        asked = body.reasoning_effort, body.chat_template_kwargs.enable_thinking
        arguments = self.template.thinking_arguments(*asked, self.dialect.may_reason)
        written = json.dumps([messages, tools.for_template], ensure_ascii=False, default=lambda image: "")
        check_characters(len(written), text_model.context, "messages")
        try:
            inputs = self.template.inputs(messages, tools.for_template, self.dialect.knows_tools, arguments)
            opening = opening_of(text_model.model, inputs) if urls and text_model.has_engine else None
        except Exception as error:  # A template is a program, which can refuse a conversation in any way.
            raise ApiError(f"The model's chat template cannot take these 'messages': {error}", "messages") from None
        ids = inputs["input_ids"][0].tolist()
        if not urls:  # The id of an image's token may lie outside the vocabulary.
            check_ids(ids, text_model.vocabulary_size, text_model.context, "messages")
        return Prompt(ids, opening, inputs if urls and opening is None else None)

    def _content_grammar(self, body: ChatBody) -> Grammar | None:
        asked = body.response_format
        if (asked.type == "json_schema") != (asked.json_schema is not None):
            raise ApiError("'response_format.json_schema' goes with the type 'json_schema'.", "response_format")
        if asked.type == "text":
            return None
        check_size(schema := asked.json_schema.definition if asked.json_schema else ANY_OBJECT, "response_format")
        return self.text_model.grammars.for_schema(schema, "response_format")

    def _prepare(self, body: ChatBody, urls: dict[str, str]) -> PreparedChat:
        text_model, dialect = self.text_model, self.dialect
        if body.top_logprobs and not body.logprobs:
            raise ApiError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        text_model.sampling.check(body)
        tools, grammar = Tools(body, text_model.grammars), self._content_grammar(body)
        prompt, has_tools = self._prompt(body, tools, urls), bool(tools.schemas)
        limit_param = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        most = text_model.room_after(prompt.ids, getattr(body, limit_param), "messages", limit_param)
        top_logprobs = body.top_logprobs if body.logprobs else None
        task = TextTask(prompt, body, 0, most, top_logprobs, shown_tokens=dialect.markers[has_tools])
        task.is_read_at_once = body.stream or has_tools or (dialect.may_reason and grammar is not None)
        new_reader = dialect.reader_maker(prompt.ids, tools.for_parser())
        return PreparedChat(body, task, tools, grammar, new_reader, dialect.may_reason, dialect.call_opening)

    async def _choose(self, chat: PreparedChat, index: int, usage: Usage, send: SendEvent | None) -> Json:
        return await Answer(self.text_model, chat, index, usage, send).run()

    async def __call__(self, body: ChatBody, held: AsyncExitStack) -> Response:
        """`held` is left once the response has been sent."""
        if urls := image_urls(body.messages):
            if not self.text_model.prompter.takes_images:
                raise ApiError("This model takes no images, and 'image_url' gives it one.", next(iter(urls)))
            await held.enter_async_context(self._image_places)
        chat = await self.text_model.worker.prepare(self._prepare, body, urls)
        usages = [Usage(len(chat.task.prompt.ids)) for _ in range(body.n)]
        choices = [partial(self._choose, chat, index, usage) for index, usage in enumerate(usages)]
        head = envelope("chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", self.model_name)
        return await respond(head, body, choices, usages)
