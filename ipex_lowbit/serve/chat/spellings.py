"""How each family of models spells its tool calls and its reasoning, as fields of transformers' response templates."""

import json
from collections.abc import Callable
from typing import NamedTuple

from ..text.responses import Json

_NAME, _SPACE = r"(?P<name>[\w.:-]+)", r"\s{0,16}"  # An open-ended run would be scanned again at every token.
_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


class CallSpelling(NamedTuple):
    """Some templates show the tools but leave out earlier calls. Those spellings have a `tag` and can `write` calls."""

    rendered: str  # It matches a template's rendering of a call of the function "probe".
    field: Json
    tag: str | None = None
    write: Callable[[list[Json]], str] | None = None


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def write_tagged(functions: list[Json]) -> str:
    return "\n".join(f"<tool_call>\n{_as_json(each)}\n</tool_call>" for each in functions)


def _write_python(functions: list[Json]) -> str:
    calls = (
        f"{each['name']}({', '.join(f'{key}={_as_json(value)}' for key, value in each['arguments'].items())})"
        for each in functions
    )
    return f"<|tool_call_start|>[{', '.join(calls)}]<|tool_call_end|>"


TAGGED_JSON = CallSpelling(  # Qwen2.5, Qwen3, Granite 4 and SmolLM3, and any model that is told of its tools in words.
    r'<tool_call>\s*\{\s*"name": ?"probe"',
    {"open_pattern": f"{_SPACE}<tool_call>", "close": "</tool_call>", "content": "json"},
    "<tool_call>",
    write_tagged,
)
CALL_SPELLINGS = [
    CallSpelling(  # Qwen3.5 and Qwen3-Coder
        r"<tool_call>\s*<function=probe>",
        {
            "open_pattern": rf"{_SPACE}<tool_call>{_SPACE}<function={_NAME}>",
            "close_pattern": rf"</function>{_SPACE}</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": _NAMED_CALL,
        },
    ),
    CallSpelling(  # Gemma 4
        r"<\|tool_call>call:probe",
        {
            "open_pattern": rf"{_SPACE}<\|tool_call>call:{_NAME}",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _NAMED_CALL,
        },
    ),
    CallSpelling(  # gpt-oss
        r"to=functions\.probe.*<\|message\|>",
        {
            "open_pattern": rf"to=functions\.{_NAME}(?![\w.:-])[^{{]{{0,64}}?<\|message\|>",
            "close": "<|call|>",
            "content": "json",
            "transform": _NAMED_CALL,
        },
    ),
    CallSpelling(  # LFM2
        r"<\|tool_call_start\|>\[probe\(",
        {
            "open_pattern": rf"{_SPACE}<\|tool_call_start\|>",
            "close": "<|tool_call_end|>",
            "content": "python-call-list",
        },
        "<|tool_call_start|>",
        _write_python,
    ),
    CallSpelling(  # Granite 3, whose small models often write the plain tag.
        r'<\|tool_call\|>\s*\[\{"name": "probe"',
        {"open_pattern": rf"{_SPACE}(?:<\|tool_call\|>|<tool_call>)", "close": "</tool_call>", "content": "json"},
        "<|tool_call|>",
        lambda functions: f"<|tool_call|>{_as_json(functions)}",
    ),
    CallSpelling(  # Mistral
        r"\[TOOL_CALLS\]probe",
        {
            "open_pattern": rf"{_SPACE}\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            "transform": _NAMED_CALL,
        },
    ),
    CallSpelling(  # Earlier Mistral
        r'\[TOOL_CALLS\]\s*\[\{"name": "probe"', {"open_pattern": rf"{_SPACE}\[TOOL_CALLS\]", "content": "json"}
    ),
    TAGGED_JSON,
    CallSpelling(  # Llama 3
        r'<\|end_header_id\|>\s*\{"name": "probe", "parameters"',
        {"open_pattern": rf'\A{_SPACE}(?:<\|python_tag\|>{_SPACE})?(?=\{{{_SPACE}"(?:name|type)")', "content": "json"},
    ),
]

# The tags around reasoning, by a sign that the chat template has. Later in an answer such a tag is a quotation.
REASONING_TAGS = {
    "think>": ("<think>", "</think>"),
    "[THINK]": ("[THINK]", "[/THINK]"),
    "<|channel>": ("<|channel>thought\n", "<channel|>"),
}
# gpt-oss writes a series of messages, each to a channel.
CHANNEL_SIGN = "<|channel|>"
CHANNELS = {
    "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
    "content": {
        "open_pattern": r"<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>)?\w{0,16}<\|message\|>",
        "close": "<|end|>",
    },
}
