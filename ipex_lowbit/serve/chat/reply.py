"""One choice's message in OpenAI's shape, sent as deltas or kept until it is whole."""

import uuid

from ..events import SendEvent
from ..text.generation import Logprob
from ..text.responses import Json
from .tools import Call


def _entry(logprob: Logprob) -> Json:
    return {"token": logprob.data.decode(errors="replace"), "logprob": logprob.value, "bytes": list(logprob.data)}


class Reply:
    def __init__(self, index: int, has_logprobs: bool, send: SendEvent | None) -> None:
        self._index, self._has_logprobs, self._send = index, has_logprobs, send
        self._content, self._reasoning = list[str](), list[str]()
        self._logprobs, self.calls = list[Logprob](), list[Json]()

    def _choice(self, name: str, message: Json, logprobs: list[Logprob], finish_reason: str | None) -> Json:
        entries = [_entry(each) | {"top_logprobs": list(map(_entry, each.alternatives))} for each in logprobs]
        shown = {"content": entries} if self._has_logprobs and (entries or name == "message") else None
        return {"index": self._index, name: message, "logprobs": shown, "finish_reason": finish_reason}

    async def _delta(self, delta: Json, logprobs: list[Logprob], finish_reason: str | None = None) -> None:
        if self._send:
            await self._send(self._choice("delta", delta, logprobs, finish_reason))
        else:
            self._logprobs += logprobs

    async def begin(self) -> None:
        await self._delta({"role": "assistant", "content": ""}, [])

    async def add_content(self, text: str, logprobs: list[Logprob]) -> None:
        self._content.append(text)
        await self._delta({"content": text}, logprobs)

    async def add_reasoning(self, text: str) -> None:
        self._reasoning.append(text)
        await self._delta({"reasoning_content": text}, [])

    async def add_call(self, call: Call) -> None:
        self.calls.append({"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": call._asdict()})
        await self._delta({"tool_calls": [{"index": len(self.calls) - 1, **self.calls[-1]}]}, [])

    async def finish(self, reason: str, logprobs: list[Logprob]) -> Json:
        reason = "tool_calls" if self.calls and reason == "stop" else reason
        await self._delta({}, logprobs, reason)
        message: Json = {"role": "assistant", "content": "".join(self._content) or (None if self.calls else "")}
        extras = {"reasoning_content": "".join(self._reasoning), "tool_calls": self.calls}
        message |= {name: value for name, value in extras.items() if value}
        return self._choice("message", message, self._logprobs, reason)
