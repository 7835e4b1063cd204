"""Makes one choice of a chat completion.

The model first writes freely: its reasoning, and then content or tool calls in its own spelling. Where that would break
a promise of the request, the answer goes on from the last good token under a grammar.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from ..events import SendEvent
from ..text.generation import Logprob, Piece, Task
from ..text.generator import Generator, Usage
from ..text.grammars import Grammar, call_opening
from ..text.responses import Json
from .fields import ChatBody
from .reader import Reader
from .reply import Reply
from .tools import Call, Tools

Forcing = Callable[[], Awaitable[str]]  # It goes on under a grammar, and returns the finish reason.


@dataclass(frozen=True)
class Chat:
    """What the choices of a request share."""

    body: ChatBody
    task: Task  # It is the first choice's, while that writes freely.
    tools: Tools
    content_grammar: Grammar | None
    new_parser: Callable[[], Any]
    may_reason: bool
    call_opening: list[int]


class Answer:
    def __init__(self, generator: Generator, chat: Chat, index: int, usage: Usage, send: SendEvent | None) -> None:
        self.generator, self.chat, self.usage = generator, chat, usage
        self.task, self.reply = replace(chat.task, choice=index), Reply(index, chat.body.logprobs, send)
        self._tokens: list[int] = []
        self._good = 0  # This many of the tokens have been passed on.
        self._logprobs: list[Logprob] = []  # Those of the tokens whose text is held back.

    async def run(self) -> Json:
        await self.reply.begin()
        tools = self.chat.tools
        has_a_choice = self.chat.may_reason or (tools.schemas and not tools.are_required)
        outcome = (None if has_a_choice else self._promised()) or await self._write_freely()
        reason = outcome if isinstance(outcome, str) else await outcome()
        return await self.reply.finish(reason, self._logprobs if reason == "length" else [])

    def _promised(self) -> Forcing | None:
        """The method that makes what the request was promised, unless a call has kept the promise."""
        if self.reply.calls:
            return None
        if self.chat.tools.are_required:
            return self._force_call
        return self._force_content if self.chat.content_grammar else None

    def _take_logprobs(self) -> list[Logprob]:
        taken, self._logprobs = self._logprobs, []
        return taken

    async def _noted(self, pieces: AsyncIterator[Piece]) -> AsyncIterator[Piece]:
        async for piece in pieces:
            self._tokens.append(piece.token)
            if piece.logprob:
                self._logprobs.append(piece.logprob)
            yield piece

    async def _write_freely(self) -> str | Forcing:
        """Returns the finish reason, or the method that is to go on."""
        chat, reader, reply = self.chat, Reader(self.chat.new_parser()), self.reply
        with self.generator.generating(self.task, self.usage) as pieces:
            async for piece in self._noted(pieces):
                for kind, value in reader.read(piece.text, piece.finish_reason):
                    if kind == "reasoning":
                        await reply.add_reasoning(value)
                    elif kind == "content" and (promised := self._promised()):
                        self._good = self._good if chat.tools.are_required else len(self._tokens) - 1
                        return promised
                    elif kind == "content" and chat.content_grammar:  # It follows a call, and is not in the schema.
                        return "stop"
                    elif kind == "content" or (kind == "unfinished" and piece.finish_reason == "length"):
                        await reply.add_content(value, self._take_logprobs())
                    elif kind == "unfinished":
                        return self._force_call if chat.tools.schemas else "stop"
                    elif kind == "calls":
                        if (calls := await self.generator.worker.prepare(chat.tools.calls_in, value)) is None:
                            return self._force_call
                        for call in calls if chat.body.parallel_tool_calls else calls[:1]:
                            await reply.add_call(call)
                        if calls and not chat.body.parallel_tool_calls:
                            return "stop"
                    self._good, self._logprobs = len(self._tokens) - bool(piece.finish_reason), []
        return "length" if piece.finish_reason == "length" else self._promised() or "stop"

    def _under(
        self, grammar: Grammar, opening: list[int], **changes: Any
    ) -> AbstractContextManager[AsyncIterator[Piece]]:
        """Generates on from the good tokens and then `opening`, with the tokens that the request has left."""
        task, self._logprobs = self.task, []
        if task.prompt.inputs is None:
            task = replace(
                task, prompt=task.prompt._replace(ids=task.prompt.ids + self._tokens[: self._good] + opening)
            )
        left = min(task.max_tokens - self.usage.completion_tokens, self.generator.context - len(task.prompt.ids))
        if left < 1:
            return nullcontext(_cut_short())
        task = replace(task, grammar=grammar, max_tokens=left, shown_tokens=(), **changes)
        return self.generator.generating(task, self.usage)

    async def _force_content(self) -> str:
        assert self.chat.content_grammar is not None
        with self._under(self.chat.content_grammar, []) as pieces:
            async for piece in self._noted(pieces):
                if piece.text:
                    await self.reply.add_content(piece.text, self._take_logprobs())
        return piece.finish_reason or "stop"

    async def _force_call(self) -> str:
        grammar = await self.generator.worker.prepare(self.chat.tools.grammar)
        changes = {"body": self.chat.body.model_copy(update={"stop": []}), "is_read_at_once": False}
        with self._under(grammar, self.chat.call_opening, **changes) as pieces:
            written = [piece async for piece in pieces]
        text, reason = "".join(piece.text for piece in written), written[-1].finish_reason or "stop"
        for name in self.chat.tools.schemas:
            if text.startswith(opening := call_opening(name)):
                await self.reply.add_call(Call(name, text[len(opening) : -1 if reason == "stop" else None]))
        return reason


async def _cut_short() -> AsyncIterator[Piece]:
    yield Piece(-1, "", None, "length")
