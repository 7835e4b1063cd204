"""Tells an answer's reasoning, content and tool calls apart as its text arrives."""

from typing import Any, Literal, NamedTuple

import regex

from ..text.responses import Json

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_WHOLE_IF_IT_PARSES = ("json", "python-call-list")


class Event(NamedTuple):
    kind: Literal["reasoning", "content", "calls"]
    text: str  # That of calls has their tags.
    start: int  # Its place in the answer's text.
    parsed: Any = None  # What the parser made of calls. It is None if they are malformed or cut short.


def _search(field: Json, side: str, text: str) -> Any:
    """Finds the tag on the "open" or the "close" side of a response template's field."""
    tags = field.get(side, [])
    pattern = field.get(f"{side}_pattern") or "|".join(map(regex.escape, [tags] if isinstance(tags, str) else tags))
    return regex.search(pattern, text, regex.DOTALL) if pattern else None


class Reader:
    """Over transformers' response parser, or over none for plain text."""

    def __init__(self, parser: Any, call_field: Json) -> None:
        self._parser, self._call_field = parser, call_field
        self._unread, self._place = "", 0  # The text that no event has had yet, and its place in the answer's.
        self._last_kind: str | None = None

    def read(self, text: str, is_last: bool) -> list[Event]:
        self._unread += text
        if self._parser is None:
            return [self._take("content", text)] if text else []
        events = []
        try:
            for raw in self._parser.feed(text):
                events.append(self._translate(raw, is_at_end=False))
            for raw in self._parser.finalize()[1] if is_last else ():
                events.append(self._translate(raw, is_at_end=True))
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            self._parser = None  # It cannot go on, so the rest is plain text.
            events.append(self._take_calls(None))
        return [each for each in events if each and each.text]

    def _take(self, kind: Any, text: str, parsed: Any = None) -> Event:
        """Passes over the markup before the text, and the text."""
        skipped = max(self._unread.find(text), 0)
        event = Event(kind, text, self._place + skipped, parsed)
        self._unread, self._place = self._unread[skipped + len(text) :], event.start + len(text)
        return event

    def _take_calls(self, parsed: Any) -> Event:
        opening = _search(self._call_field, "open", self._unread)
        text = self._unread[opening.start() if opening else 0 :]
        if parsed is not None and (closing := _search(self._call_field, "close", text[1:])):
            text = text[: 1 + closing.end()]
        self._last_kind = "calls"
        return self._take("calls", text, parsed)

    def _translate(self, raw: Json, is_at_end: bool) -> Event | None:
        if raw["field"] == "tool_calls":
            if raw["type"] != "region_close":
                return None
            is_whole = not is_at_end or self._call_field.get("content") in _WHOLE_IF_IT_PARSES
            is_whole = is_whole or _search(self._call_field, "close", self._unread)
            return self._take_calls(raw["value"] if is_whole else None)
        if raw["type"] != "region_chunk":
            return None
        kind, text = "reasoning" if raw["field"] in REASONING_FIELDS else "content", raw["text"]
        if kind != (self._last_kind or "content"):
            text = text.lstrip("\n")  # The line breaks after a tag belong to the markup.
        self._last_kind = kind if text else self._last_kind
        return self._take(kind, text)
