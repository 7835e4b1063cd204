"""Tells an answer's reasoning, content and tool calls apart as its text arrives."""

from typing import Any, Literal

from .dialects import REASONING_FIELDS

# An "unfinished" call is one that the text ends in or that could not be parsed. Its value is its text.
Event = tuple[Literal["reasoning", "reasoning_end", "content", "calls", "unfinished"], Any]


class Reader:
    """Over transformers' response parser, or over none for plain text."""

    def __init__(self, parser: Any) -> None:
        self._parser, self._call = parser, list[str]()
        self._last_kind: str | None = None

    def read(self, text: str, finish_reason: str | None) -> list[Event]:
        if self._parser is None:
            return [("content", text)] if text else []
        events: list[Event] = []
        try:
            for raw in self._parser.feed(text):
                events += self._translate(raw)
            for raw in self._parser.finalize()[1] if finish_reason else ():
                if finish_reason == "length" and (raw["type"], raw["field"]) == ("region_close", "tool_calls"):
                    raise ValueError  # Some spellings of a call still parse when they are cut short.
                events += self._translate(raw)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            events.append(("unfinished", "".join(self._call)))
        return events

    def _translate(self, raw: dict[str, Any]) -> list[Event]:
        is_chunk, is_close = raw["type"] == "region_chunk", raw["type"] == "region_close"
        if raw["field"] == "tool_calls":
            self._call = [*self._call, raw["text"]] if is_chunk else []
            self._last_kind = None
            return [("calls", raw["value"])] if is_close else []
        kind: Literal["reasoning", "content"] = "reasoning" if raw["field"] in REASONING_FIELDS else "content"
        if is_close and kind == "reasoning":
            return [("reasoning_end", None)]
        # The white space after a tag belongs to the markup.
        if is_chunk and (text := raw["text"] if kind == self._last_kind else raw["text"].lstrip()):
            self._last_kind = kind
            return [(kind, text)]
        return []
