"""How a model spells its reasoning and its tool calls, as fields of transformers' response templates."""

import json
import re
from dataclasses import dataclass
from typing import Any

from ...prompts import Prompter, special_tokens

Field = dict[str, Any]
CALL_TAGS = "<tool_call>", "</tool_call>"
_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_NAME = r"(?P<name>[\w.:-]+)"
_TAGGED_JSON: Field = {"open_pattern": rf"\s*{CALL_TAGS[0]}", "close": CALL_TAGS[1], "content": "json"}

# A model has the first spelling whose sign is in its chat template.
_CALLS: dict[str, Field] = {
    "<function=": {  # Qwen3.5 and Qwen3-Coder
        "open_pattern": rf"\s*<tool_call>\s*<function={_NAME}>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
        "transform": _NAMED_CALL,
    },
    "<|tool_call>": {  # Gemma 4
        "open_pattern": rf"\s*<\|tool_call>call:{_NAME}",
        "close": "<tool_call|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "transform": _NAMED_CALL,
    },
    "to=functions.": {  # gpt-oss
        "open_pattern": rf"to=functions\.{_NAME}(?![\w.:-])[^{{]*?<\|message\|>",
        "close": "<|call|>",
        "content": "json",
        "transform": _NAMED_CALL,
    },
    "<|tool_list_start|>": (
        _LFM2 := {
            "open_pattern": r"\s*<\|tool_call_start\|>",
            "close": "<|tool_call_end|>",
            "content": "python-call-list",
        }
    ),
    "<|tool_call_start|>": _LFM2,
    "<|tool_call|>": {"open_pattern": r"\s*<\|tool_call\|>", "content": "json"},  # Granite 3
    "[ARGS]": {  # Mistral
        "open_pattern": rf"\s*\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
        "transform": _NAMED_CALL,
    },
    "[TOOL_CALLS]": {"open_pattern": r"\s*\[TOOL_CALLS\]", "content": "json"},  # Earlier Mistral
    "<arg_key>": {},  # GLM has the same tags as the next, around a spelling that is not read here.
    "<tool_call>": _TAGGED_JSON,  # Qwen2.5, Qwen3, Granite 4, SmolLM3
    "ipython": {"open_pattern": r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)")', "content": "json"},  # Llama 3
}
_REASONING = {
    "</think>": ("<think>", "</think>"),
    "<think>": ("<think>", "</think>"),
    "[THINK]": ("[THINK]", "[/THINK]"),
    "<|channel>": ("<|channel>thought\n", "<channel|>"),
    "<|channel|>": ("<|channel|>analysis<|message|>", "<|end|>"),
}
_CHANNEL_CONTENT: Field = {"open_pattern": r"<\|channel\|>(?:final|commentary)<\|message\|>", "close": "<|end|>"}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Dialect:
    response_template: dict[str, Any]
    knows_tools: bool  # Otherwise the tools are described in words, and the calls are JSON between `CALL_TAGS`.
    reasoning_opening: str | None  # With a response template of our own, a prompt that ends so is mid-reasoning.
    is_own: bool

    @property
    def has_reasoning(self) -> bool:
        return any(name in self.response_template["fields"] for name in REASONING_FIELDS)

    @property
    def call_opening(self) -> str:
        """Text after which the model expects to write a call as a JSON object."""
        return (
            f"{CALL_TAGS[0]}\n"
            if _TAGGED_JSON.items() <= self.response_template["fields"]["tool_calls"].items()
            else ""
        )

    def template_for(self, has_tools: bool) -> dict[str, Any] | None:
        """None stands for plain text."""
        fields = self.response_template["fields"]
        fields = {name: field for name, field in fields.items() if has_tools or name != "tool_calls"}
        return None if fields == {"content": {}} else self.response_template | {"fields": fields}

    def begun_answer(self, prompt_end: str) -> str:
        """What a parser must see of the end of the prompt."""
        if not self.is_own:
            return prompt_end
        opening = self.reasoning_opening
        return opening if opening and prompt_end.rstrip().endswith(opening.rstrip()) else ""


def marker_tokens(template: dict[str, Any] | None, tokenizer: Any) -> frozenset[int]:
    """The special tokens that a parser with this template must see."""
    spelled = json.dumps(template, ensure_ascii=False).replace("\\", "")
    return frozenset(token for token, name in special_tokens(tokenizer).items() if name in spelled)


def dialect_of(prompter: Prompter) -> Dialect:
    text = prompter.chat_template
    shows_tools = bool(re.search(r"\{[%{][^}]*tools\b", text))
    brought = getattr(prompter.tokenizer, "response_template", None)
    if brought:
        template, opening = brought | {"fields": dict(brought["fields"])}, None
        calls = brought["fields"].get("tool_calls")
    else:
        opening, closing = next((tags for sign, tags in _REASONING.items() if sign in text), (None, None))
        fields: dict[str, Field] = {"content": _CHANNEL_CONTENT if "<|channel|>" in text else {}}
        if opening:  # Later in an answer, the tag is a quotation.
            fields["reasoning_content"] = {"open_pattern": rf"\A\s*{re.escape(opening)}", "close": closing}
        template = {"start_anchor_pattern": r"\A", "fields": fields}
        calls = next((field for sign, field in _CALLS.items() if sign in text), None)
    knows_tools = shows_tools and bool(calls)
    template["fields"]["tool_calls"] = (calls if knows_tools and calls else _TAGGED_JSON) | {"repeats": True}
    return Dialect(template, knows_tools, opening, not brought)
