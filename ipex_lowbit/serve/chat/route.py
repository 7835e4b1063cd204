"""Checks a chat request, renders its prompt, and starts its choices."""

import asyncio
import json
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from starlette.responses import Response

from ...hf.generation.stepwise import opening_of
from .. import limits
from ..context import check_characters, ids_of
from ..errors import ApiError
from ..events import SendEvent
from ..text.generation import Prompt, Task
from ..text.generator import Generator, Usage
from ..text.grammars import ANY_OBJECT, Grammar, check_size
from ..text.responses import Json, envelope, respond
from .answer import Answer, Chat
from .dialects import dialect_of, marker_tokens
from .fields import ChatBody
from .images import read_images
from .messages import image_urls, template_messages, with_joined_texts, with_tools_in_words
from .tools import Tools

_PROMPT_END = 32  # These many last tokens hold what the template has written of the answer.


class Chats:
    def __init__(self, generator: Generator, model_name: str) -> None:
        self.generator, self.prompter, self.model_name = generator, generator.prompter, model_name
        self.dialect, tokenizer = dialect_of(self.prompter), generator.tokenizer
        self._templates = {has_tools: self.dialect.template_for(has_tools) for has_tools in (False, True)}
        self._markers = {has_tools: marker_tokens(each, tokenizer) for has_tools, each in self._templates.items()}
        self._call_opening = tokenizer.encode(self.dialect.call_opening, add_special_tokens=False)
        self._image_places = asyncio.Semaphore(limits.IMAGE_REQUESTS_AT_ONCE)

    def _thinking(self, body: ChatBody) -> Json:
        """The template's arguments that say how much the model should reason."""
        effort, is_on = body.reasoning_effort, body.chat_template_kwargs.enable_thinking
        arguments: Json = {} if is_on is None else {"enable_thinking": is_on}
        has_switch = "enable_thinking" in self.prompter.chat_template
        if is_on is not None and not has_switch and is_on != self.dialect.has_reasoning:
            raise ApiError("This model's chat template has no 'enable_thinking'.", "chat_template_kwargs")
        if effort is None or (effort == "none" and not self.dialect.has_reasoning):
            return arguments
        if "reasoning_effort" in self.prompter.chat_template and effort in ("low", "medium", "high"):
            return arguments | {"reasoning_effort": effort}
        if not has_switch:
            raise ApiError(f"This model has no 'reasoning_effort' of {effort!r}.", "reasoning_effort")
        return {"enable_thinking": effort not in ("none", "minimal")} | arguments

    def _prompt(self, body: ChatBody, tools: Tools) -> Prompt:
        generator, images = self.generator, read_images(image_urls(body.messages))
        messages, arguments = template_messages(body.messages, images), self._thinking(body)
        written = json.dumps([messages, tools.for_template], ensure_ascii=False, default=lambda image: "")
        check_characters(len(written), generator.context, "messages")
        if not self.dialect.knows_tools:
            messages = with_tools_in_words(messages, tools.for_template)
        elif tools.for_template:
            arguments["tools"] = tools.for_template
        messages = with_joined_texts(messages, keeps_parts=self.prompter.takes_images)
        try:
            inputs = self.prompter.chat_inputs(messages, **arguments)
            opening = opening_of(generator.model, inputs) if images and generator.has_engine else None
        except Exception as error:  # A template is a program, which can fail on a conversation in any way.
            raise ApiError(f"The model's chat template cannot take these 'messages': {error}", "messages") from None
        ids = inputs["input_ids"][0].tolist()
        if not images:
            ids_of(ids, self.prompter, generator.vocabulary_size, generator.context, "messages")
        return Prompt(ids, opening, inputs if images and opening is None else None)

    def _content_grammar(self, body: ChatBody) -> Grammar | None:
        asked = body.response_format
        if (asked.type == "json_schema") != (asked.json_schema is not None):
            raise ApiError("'response_format.json_schema' goes with the type 'json_schema'.", "response_format")
        if asked.type == "text":
            return None
        check_size(schema := asked.json_schema.definition if asked.json_schema else ANY_OBJECT, "response_format")
        return self.generator.grammars.for_schema(schema, "response_format")

    def _prepare(self, body: ChatBody) -> Chat:
        generator = self.generator
        if body.top_logprobs and not body.logprobs:
            raise ApiError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
        generator.sampling.biases(body)
        tools, grammar = Tools(body, generator.grammars), self._content_grammar(body)
        prompt, has_tools = self._prompt(body, tools), bool(tools.schemas)
        limit_param = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        most = generator.room_after(prompt.ids, getattr(body, limit_param), "messages", limit_param)
        template, top_logprobs = self._templates[has_tools], body.top_logprobs if body.logprobs else None
        task = Task(prompt, body, 0, most, top_logprobs, shown_tokens=self._markers[has_tools])
        task.is_read_at_once = body.stream or has_tools or (template is not None and grammar is not None)
        begun = self.dialect.begun_answer(generator.tokenizer.decode(prompt.ids[-_PROMPT_END:]))

        def new_parser() -> Any:
            return template and generator.tokenizer.get_response_parser(
                template, prefix=begun, tools=tools.for_template
            )

        return Chat(body, task, tools, grammar, new_parser, self.dialect.has_reasoning, self._call_opening)

    async def _choose(self, chat: Chat, index: int, usage: Usage, send: SendEvent | None) -> Json:
        return await Answer(self.generator, chat, index, usage, send).run()

    async def __call__(self, body: ChatBody, held: AsyncExitStack) -> Response:
        """`held` is left once the response has been sent."""
        if urls := image_urls(body.messages):
            if not self.prompter.takes_images:
                raise ApiError("This model takes no images, and 'image_url' gives it one.", next(iter(urls)))
            await held.enter_async_context(self._image_places)
        chat = await self.generator.worker.prepare(self._prepare, body)
        usages = [Usage(len(chat.task.prompt.ids)) for _ in range(body.n)]
        choices = [partial(self._choose, chat, index, usage) for index, usage in enumerate(usages)]
        head = envelope("chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", self.model_name)
        return await respond(head, body, choices, usages)
