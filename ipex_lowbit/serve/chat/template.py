"""A model's chat template. Small conversations show what it can render, and the rest is reshaped for it."""

import json
import re
from typing import Any

from torch import Tensor

from ...prompts import Prompter
from ..errors import ApiError
from ..text.responses import Json
from . import reshaping
from .spellings import CALL_SPELLINGS, TAGGED_JSON, CallSpelling, write_tagged

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "probe", "description": "Described", "parameters": _PARAMETERS}}]
_SWITCHES = ("enable_thinking", "thinking")


def _said(*roles: str) -> list[Json]:
    return [{"role": role, "content": [reshaping.text_part(f"Words{number}")]} for number, role in enumerate(roles)]


def _with_calls(count: int, **fields: Any) -> list[Json]:
    question, answer, *results = _said("user", "assistant", *["tool"] * count)
    ids = [f"abcdefgh{number}" for number in range(count)]
    calls = [
        {"id": each, "type": "function", "function": {"name": "probe", "arguments": {"key": f"Value{number}"}}}
        for number, each in enumerate(ids)
    ]
    paired = [result | {"name": "probe", "tool_call_id": each} for result, each in zip(results, ids, strict=True)]
    return [question, answer | {"content": [], "tool_calls": calls} | fields, *paired]


class ChatTemplate:
    def __init__(self, prompter: Prompter) -> None:
        self.prompter = prompter
        self._takes_system = self._shows_all("system", "user")
        self._takes_late_system = self._shows_all("user", "assistant", "system", "user")
        self._takes_repeats = self._shows_all("user", "user")
        offered, called = self._probe(_said("user"), tools=_TOOLS), self._probe(_with_calls(1), tools=_TOOLS)
        self._shows_calls = "Value0" in called
        self._takes_two_calls = "Value1" in self._probe(_with_calls(2), tools=_TOOLS)
        crowded = _with_calls(1, content=[reshaping.text_part("Words")], reasoning_content="Thought")
        self._takes_crowded_calls = bool(self._probe(crowded, tools=_TOOLS))
        self.shows_tools = "Described" in offered and "Words2" in called
        self.spelling = self._spelling(offered, called) if self.shows_tools else None
        self._switch = next((name for name in _SWITCHES if self._differs(name, True, False)), None)
        self._takes_effort = self._differs("reasoning_effort", "low", "high")

    def _probe(self, messages: list[Json], **arguments: Any) -> str:
        try:
            return self.prompter.render(reshaping.with_joined_texts(messages, self.prompter.takes_images), **arguments)
        except Exception:  # A template is a program, which can refuse a conversation in any way.
            return ""

    def _shows_all(self, *roles: str) -> bool:
        text = self._probe(_said(*roles))
        return all(f"Words{number}" in text for number in range(len(roles)))

    def _differs(self, name: str, one: object, other: object) -> bool:
        is_read = name in self.prompter.chat_template  # The time of day could make any two renderings differ.
        return is_read and self._probe(_said("user"), **{name: one}) != self._probe(_said("user"), **{name: other})

    def _spelling(self, offered: str, called: str) -> CallSpelling | None:
        if self._shows_calls:
            return next((each for each in CALL_SPELLINGS if re.search(each.rendered, called)), None)
        known = self.prompter.tokenizer.get_added_vocab()
        return next((each for each in CALL_SPELLINGS if each.tag and (each.tag in known or each.tag in offered)), None)

    def thinking_arguments(self, effort: str | None, is_on: bool | None, may_reason: bool) -> Json:
        """The arguments that say how much the model should reason."""
        arguments: Json = {}
        if self._takes_effort and effort in ("low", "medium", "high"):
            arguments["reasoning_effort"] = effort
        elif effort and self._switch:
            arguments[self._switch] = effort not in ("none", "minimal")
        elif effort and (may_reason or effort != "none"):
            raise ApiError(f"This model has no 'reasoning_effort' of {effort!r}.", "reasoning_effort")
        if is_on is not None and self._switch:
            arguments[self._switch] = is_on
        elif is_on not in (None, may_reason):
            raise ApiError("This model's chat template has no 'enable_thinking'.", "chat_template_kwargs")
        return arguments

    def inputs(self, messages: list[Json], tools: list[Json], is_native: bool, arguments: Json) -> dict[str, Tensor]:
        """Unless the tools go to the template as they are (`is_native`), they are described in words."""
        messages, tools = self.prompter.marked_messages(messages), self.prompter.marked_tools(tools)
        messages = reshaping.with_one_system_message(messages, self._takes_system, self._takes_late_system)
        if not is_native:
            messages = reshaping.with_results_in_words(reshaping.with_calls_in_words(messages, write_tagged))
            if tools:
                messages[0]["content"].insert(0, reshaping.text_part(_description(tools)))
        elif not self._shows_calls:
            messages = reshaping.with_calls_in_words(messages, (self.spelling or TAGGED_JSON).write or write_tagged)
        elif not self._takes_two_calls:
            messages = reshaping.with_one_call_each(messages)
        if not self._takes_crowded_calls:
            messages = reshaping.without_reasoning_beside_text_and_calls(messages)
        if not self._takes_repeats:
            messages = reshaping.with_alternating_roles(messages)
        messages = reshaping.with_joined_texts(messages, self.prompter.takes_images)
        return self.prompter.chat_inputs(messages, **arguments, **({"tools": tools} if tools and is_native else {}))


def _description(tools: list[Json]) -> str:
    functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = write_tagged([{"name": "NAME OF THE FUNCTION", "arguments": {"PARAMETER": "VALUE"}}])
    return (
        f"You may call these functions:\n{functions}\n\nTo call one, write:\n{example}\n"
        "Call a function only when the user's request needs it. Otherwise, and once you have its result, answer in "
        "plain words.\n"
    )
