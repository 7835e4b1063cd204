"""Makes one choice of a chat completion.

The model first writes freely: its reasoning, and then content or tool calls in its own spelling. Where that would break
a promise of the request, the answer goes back to before the offending text, and goes on under a grammar.
"""

from bisect import bisect_right
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..events import SendEvent
from ..text.generation import Logprob, Piece, TextTask
from ..text.grammars import Grammar, call_opening
from ..text.model import TextModel, Usage
from ..text.responses import Json
from .fields import ChatBody
from .reader import Event, Reader
from .reply import Reply
from .tools import Call, Tools


@dataclass(frozen=True)
class PreparedChat:
    """What the choices of a request share."""

    body: ChatBody
    task: TextTask  # It is the first choice's, while that writes freely.
    tools: Tools
    content_grammar: Grammar | None
    new_reader: Callable[[], Reader]
    may_reason: bool
    call_opening: list[int]


class _Retry(NamedTuple):
    start: int  # The text before this place stays.
    tool_names: Collection[str]  # One of these is called. With none, the content follows its schema.


class Answer:
    def __init__(self, model: TextModel, chat: PreparedChat, index: int, usage: Usage, send: SendEvent | None) -> None:
        self.model, self.chat, self.usage = model, chat, usage
        self.task, self.reply = replace(chat.task, choice=index), Reply(index, chat.body.logprobs, send)
        self._tokens: list[int] = []
        self._places = [0]  # Where each token's text begins, and then where the last one's ends.
        self._logprobs: list[Logprob] = []  # Those of the tokens whose text is held back.
        self._finish_reason = "stop"

    async def run(self) -> Json:
        await self.reply.begin()
        tools = self.chat.tools
        has_a_choice = self.chat.may_reason or (tools.schemas and not tools.are_required)
        if retry := (None if has_a_choice else self._unkept_promise(0)) or await self._write_freely():
            await (self._force_call if retry.tool_names else self._force_content)(retry)
        return await self.reply.finish(self._finish_reason, self._logprobs if self._finish_reason == "length" else [])

    def _unkept_promise(self, start: int) -> _Retry | None:
        tools = self.chat.tools
        if self.reply.calls or not (tools.are_required or self.chat.content_grammar):
            return None
        return _Retry(start, tools.schemas if tools.are_required else ())

    def _take_logprobs(self) -> list[Logprob]:
        taken, self._logprobs = self._logprobs, []
        return taken

    def _note(self, piece: Piece) -> None:
        self._finish_reason = piece.finish_reason or "stop"
        if piece.logprob:
            self._logprobs.append(piece.logprob)
        if not piece.finish_reason:
            self._tokens.append(piece.token)
            self._places.append(self._places[-1] + len(piece.text))

    async def _write_freely(self) -> _Retry | None:
        reader = self.chat.new_reader()
        with self.model.generating(self.task, self.usage) as pieces:
            async for piece in pieces:
                self._note(piece)
                for event in reader.read(piece.text, is_last=bool(piece.finish_reason)):
                    if retry := await self._pass_on(event):
                        return retry
                    has_left_the_schema = self.chat.content_grammar and event.kind == "content"
                    if self.reply.calls and (has_left_the_schema or not self.chat.body.parallel_tool_calls):
                        return None
        return self._unkept_promise(self._places[-1])

    async def _pass_on(self, event: Event) -> _Retry | None:
        chat, logprobs = self.chat, self._take_logprobs()
        if event.kind == "reasoning":
            await self.reply.add_reasoning(event.text)
            return None
        if event.kind == "calls":
            if (calls := await self.model.worker.prepare(chat.tools.calls_in, event.parsed)) is not None:
                for call in calls if chat.body.parallel_tool_calls else calls[:1]:
                    await self.reply.add_call(call)
                return None
            # Text that names no tool may be no call at all, and an agent would carry out one that we made up.
            if self._finish_reason != "length" and (name := chat.tools.named_in(event.text)):
                return _Retry(event.start, [name])
        if not (retry := self._unkept_promise(event.start)) and not chat.content_grammar:
            await self.reply.add_content(event.text, logprobs)
        return retry

    def _under(
        self, grammar: Grammar, retry: _Retry, opening: list[int], **changes: Any
    ) -> AbstractContextManager[AsyncIterator[Piece]]:
        """Generates on from the text that stays and then `opening`, with the tokens that the request has left."""
        prompt, self._logprobs = self.task.prompt, []
        if prompt.inputs is None:
            kept = self._tokens[: bisect_right(self._places, retry.start) - 1]
            prompt = prompt._replace(ids=prompt.ids + kept + opening)
        left = min(self.task.max_tokens - self.usage.completion_tokens, self.model.context - len(prompt.ids))
        if left < 1:
            return nullcontext(_cut_short())
        task = replace(self.task, prompt=prompt, grammar=grammar, max_tokens=left, shown_tokens=(), **changes)
        return self.model.generating(task, self.usage)

    async def _force_content(self, retry: _Retry) -> None:
        assert self.chat.content_grammar is not None
        with self._under(self.chat.content_grammar, retry, []) as pieces:
            async for piece in pieces:
                self._note(piece)
                if piece.text:
                    await self.reply.add_content(piece.text, self._take_logprobs())

    async def _force_call(self, retry: _Retry) -> None:
        grammar = await self.model.worker.prepare(self.chat.tools.grammar, retry.tool_names)
        changes = {"body": self.chat.body.model_copy(update={"stop": []}), "is_read_at_once": False}
        with self._under(grammar, retry, self.chat.call_opening, **changes) as pieces:
            written = [piece async for piece in pieces]
        text, self._finish_reason = "".join(piece.text for piece in written), written[-1].finish_reason or "stop"
        for name in retry.tool_names:
            if text.startswith(opening := call_opening(name)):
                await self.reply.add_call(
                    Call(name, text[len(opening) : -1 if self._finish_reason == "stop" else None])
                )


async def _cut_short() -> AsyncIterator[Piece]:
    yield Piece(-1, "", None, "length")
