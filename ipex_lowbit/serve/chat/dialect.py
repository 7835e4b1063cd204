"""Sets up the reading of a model's answers: by its tokenizer's response template, or by its family's spellings."""

import json
import re
from collections.abc import Callable
from functools import partial

from ...prompts import special_tokens
from ..text.responses import Json
from .reader import REASONING_FIELDS, Reader
from .spellings import CHANNEL_SIGN, CHANNELS, REASONING_TAGS, TAGGED_JSON
from .template import ChatTemplate

_PROMPT_END = 32  # These many last tokens hold what the chat template has written of the answer.


def _own_fields(chat_template: str) -> tuple[Json, str | None]:
    """The fields for content and reasoning, and the tag with which a prompt may leave the reasoning open."""
    if CHANNEL_SIGN in chat_template:
        return CHANNELS, None
    for sign, (opening, closing) in REASONING_TAGS.items():
        if sign in chat_template:
            reasoning = {"open_pattern": rf"\A\s{{0,16}}{re.escape(opening)}", "close": closing}
            return {"content": {}, "reasoning_content": reasoning}, opening
    return {"content": {}}, None


class Dialect:
    def __init__(self, template: ChatTemplate) -> None:
        self._tokenizer = tokenizer = template.prompter.tokenizer
        self._brought = getattr(tokenizer, "response_template", None)
        fields, self._reasoning_tag = _own_fields(template.prompter.chat_template)
        self._base = self._brought or {"start_anchor_pattern": r"\A", "fields": fields}
        calls = self._base["fields"].get("tool_calls") or (template.spelling and template.spelling.field)
        self.knows_tools = template.shows_tools and bool(calls)
        calls = calls if calls and self.knows_tools else TAGGED_JSON.field
        plain = {name: field for name, field in self._base["fields"].items() if name != "tool_calls"}
        self._fields = {False: plain, True: plain | {"tool_calls": calls | {"repeats": True}}}  # By having tools.
        self.markers = {has_tools: self._special_tokens_in(each) for has_tools, each in self._fields.items()}
        self.may_reason = any(name in plain for name in REASONING_FIELDS)
        # After these tokens the model expects to write a call as a JSON object.
        is_tagged = calls is TAGGED_JSON.field
        self.call_opening = tokenizer.encode(f"{TAGGED_JSON.tag}\n", add_special_tokens=False) if is_tagged else []

    def _special_tokens_in(self, fields: Json) -> frozenset[int]:
        spelled = json.dumps(fields, ensure_ascii=False).replace("\\", "")
        return frozenset(token for token, name in special_tokens(self._tokenizer).items() if name in spelled)

    def reader_maker(self, prompt: list[int], tools: list[Json]) -> Callable[[], Reader]:
        """The result does not use the tokenizer's core, so any thread may call it."""
        fields = self._fields[bool(tools)]
        if fields == {"content": {}}:
            return partial(Reader, None, {})
        begun, tag = self._tokenizer.decode(prompt[-_PROMPT_END:]), self._reasoning_tag
        if not self._brought:
            begun = tag if tag and begun.rstrip().endswith(tag.rstrip()) else ""
        parser = partial(
            self._tokenizer.get_response_parser, self._base | {"fields": fields}, prefix=begun, tools=tools
        )
        return lambda: Reader(parser(), fields.get("tool_calls", {}))
