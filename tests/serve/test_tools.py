"""Tool calls and reasoning, from a model that says what the test tells it to."""

import functools
import json

import openai
import pytest
from servers import CHAT_TEMPLATE, END, HELLO, InProcess, chat_model, joined, tokenizer

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}
STRICT = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
TOOLS = [WEATHER, {"type": "function", "function": {"name": "time"}}]
ARGUMENTS = '{"city": "Zürich", "days": 2}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
RENDERED = '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>'
RENDERED_XML = "<tool_call>\n<function=NAME>ARGUMENTS"
CALLED = ("weather", ARGUMENTS)
tiny_model = functools.cache(chat_model)


def speaking(call, signs="", special=(), prompt_end="", **attributes):
    """A server whose chat template renders a call so, and holds those signs of how its model reasons."""
    call = call.replace("NAME", "{{ c.function.name }}").replace("ARGUMENTS", "{{ c.function.arguments | tojson }}")
    messages = CHAT_TEMPLATE.replace("<|stop|>", f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}<|stop|>")
    own = tokenizer(f"{{# {signs} #}}{{{{ tools | tojson if tools }}}}{messages}{prompt_end}", special)
    for name, value in attributes.items():
        setattr(own, name, value)
    return InProcess(tiny_model(), own)


@pytest.fixture(scope="module")
def thinker():
    with speaking(RENDERED, "<think>", prompt_end="{{ '[quick]' if enable_thinking is false }}") as server:
        yield server


def said(server, *script, **options):
    """The answer, once it has been checked to be the same in a stream."""
    server.script = list(script)
    streamed = joined(chunks := list(server.chat(stream=True, seed=0, **options)))
    assert not server.script
    server.script = list(script)
    choice = server.chat(seed=0, **options).choices[0]
    calls = [(each.function.name, each.function.arguments) for each in choice.message.tool_calls or ()]
    reasoning = getattr(choice.message, "reasoning_content", "")
    assert streamed == {"content": choice.message.content or "", "reasoning": reasoning, "calls": calls}
    assert chunks[-1].choices[0].finish_reason == choice.finish_reason
    return reasoning, choice.message.content, calls, choice.finish_reason


GEMMA = ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>"]
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
XML = "<function=weather>\n<parameter=city>\nZürich\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"


LFM2 = ["<|tool_call_start|>", "<|tool_call_end|>"]
PYTHON_CALL = '<|tool_call_start|>[weather(city="Zürich", days=2)]<|tool_call_end|>'
DIALECTS = {
    "qwen2.5": ((RENDERED,), "", "", TAGGED),
    "qwen3.5": ((RENDERED_XML, "<think>"), "<think>Hm.</think>\n\n", "", f"<tool_call>\n{XML}\n</tool_call>"),
    "gemma4": (
        ("<|tool_call>call:NAME ARGUMENTS", "<|channel>", GEMMA),
        "<|channel>thought\nHm.<channel|>",
        "",
        '<|tool_call>call:weather{city:<|"|>Zürich<|"|>,days:2}<tool_call|>',
    ),
    "gpt-oss": (
        ('to={{ "functions." }}NAME<|channel|>commentary json<|message|>ARGUMENTS', "", HARMONY),
        THOUGHT,
        "<|channel|>final <|constrain|>json<|message|>",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
    ),
    "lfm2": (("", "", LFM2), "", "", PYTHON_CALL),
    "granite": (("", "", ["<|tool_call|>"]), "", "", f"<|tool_call|>[{CALL}]"),
    "granite-small": (("", "", ["<|tool_call|>"]), "", "", f"<tool_call>[{CALL}]"),
    "mistral-v3": (('[TOOL_CALLS][{"name": "NAME", ARGUMENTS', "", ["[TOOL_CALLS]"]), "", "", f"[TOOL_CALLS][{CALL}]"),
    "mistral": (
        ("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", "[THINK]", ["[ARGS]"]),
        "[THINK]Hm.[/THINK]",
        "",
        f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
    ),
    "llama3": (
        ('<|end_header_id|>{"name": "NAME", "parameters": ARGUMENTS}', "", ["<|python_tag|>"]),
        "",
        "",
        CALL.replace("arguments", "parameters"),
    ),
}


@pytest.mark.parametrize(("template", "thought", "text", "call"), DIALECTS.values(), ids=DIALECTS)
def test_each_dialect(template, thought, text, call):
    with speaking(*template) as server:
        reasoning = thought and "Hm."
        assert said(server, thought + call, tools=TOOLS) == (reasoning, None, [CALLED], "tool_calls")
        assert server.processor.decode(server.prompts[-1]).startswith('[{"type": "function"')
        assert said(server, f"{thought}{text}It is {{wet}}.", tools=TOOLS) == (reasoning, "It is {wet}.", [], "stop")


def test_the_tokenizers_own_response_template_comes_first():
    fields = {
        "thinking": {"open": "((", "close": "))"},
        "tool_calls": {"open": "CALL", "close": "OVER", "content": "json", "transform": {"function": "{content}"}},
        "content": {},
    }
    template = {"start_anchor": "<|start|>assistant\n", "fields": fields}
    with speaking(RENDERED, prompt_end="((", response_template=template) as server:
        assert said(server, f"Hm.))Well.CALL{CALL}OVER", tools=TOOLS) == ("Hm.", "Well.", [CALLED], "tool_calls")


def test_a_prompt_that_ends_inside_the_reasoning():
    with speaking(RENDERED, prompt_end="<think>\n") as server:
        assert said(server, "Hm.</think>\n\nA <think> tag.") == ("Hm.", "A <think> tag.", [], "stop")


def test_a_template_without_tools_is_told_of_them_in_words(server):
    server.script = [TAGGED, "Wet."]
    message = server.chat(tools=TOOLS).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
    assert server.chat([*HELLO, message, result], tools=TOOLS).choices[0].message.content == "Wet."
    prompt = server.processor.decode(server.prompts[-1])
    assert json.dumps(PARAMETERS, ensure_ascii=False) in prompt and f"assistant\n{TAGGED}<|stop|>" in prompt
    assert "user\n<tool_response>\nrain\n</tool_response>" in prompt


def test_a_template_with_tools_gets_earlier_arguments_as_objects(thinker):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    messages = [
        *HELLO,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": ""},
    ]
    thinker.chat(messages, tools=TOOLS, max_tokens=1)
    assert TAGGED in thinker.processor.decode(thinker.prompts[-1])
    thinker.chat(tools=[{"type": "function", "function": {"name": "f", "parameters": {"<|stop|>": 1}}}], max_tokens=1)
    assert thinker.prompts[-1].count(END) == 1 and '{"<|stop|>": 1}' in thinker.processor.decode(thinker.prompts[-1])


def test_several_calls_after_some_text(thinker):
    script = f"Let me see.\n{TAGGED}\n" + '<tool_call>{"name": "time", "arguments": {}}</tool_call>'
    assert said(thinker, script, tools=TOOLS) == ("", "Let me see.", [CALLED, ("time", "{}")], "tool_calls")
    assert said(thinker, script, tools=TOOLS, parallel_tool_calls=False)[2] == [CALLED]
    assert said(thinker, script, tools=TOOLS, tool_choice="none")[1:] == (script, [], "stop")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_a_required_call_is_enforced(server, choice):
    tools = [WEATHER] if choice == "required" else TOOLS
    for answer in server.chat(tools=tools, tool_choice=choice, n=4, stop="e").choices:
        (call,) = answer.message.tool_calls
        arguments = json.loads(call.function.arguments)
        assert (call.function.name, answer.finish_reason) == ("weather", "tool_calls")
        assert arguments.keys() == {"city", "days"} and 1 <= arguments["days"] <= 9


def test_a_loose_tool_whose_schema_cannot_be_enforced_takes_any_object(server):
    function = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"not": {"const": 1}}}}}
    options = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    assert said(server, '{"name": "f", "arguments": {"a": 2}}', **options)[2] == [("f", '{"a": 2}')]
    function["strict"] = True
    with pytest.raises(openai.BadRequestError, match=r"tools\[0\]"):
        server.chat(**options)


@pytest.mark.parametrize(
    ("tool", "first", "options"),
    [
        (WEATHER, TAGGED.replace("}}", "}"), {}),
        (WEATHER, TAGGED.replace("weather", "climate"), {"tool_choice": "required"}),
        (WEATHER, TAGGED.replace("2", "NaN"), {}),
        (STRICT, TAGGED.replace("2", "20"), {}),
        (WEATHER, "No need.", {"tool_choice": "required"}),
        (WEATHER, "", {"tool_choice": "required"}),
    ],
)
def test_a_bad_call_is_made_again_after_the_reasoning(thinker, tool, first, options):
    answer = said(thinker, f"<think>Hm.</think>{first}", CALL, tools=[tool], **options)
    assert answer == ("Hm.", None, [CALLED], "tool_calls")
    assert thinker.processor.decode(thinker.prompts[-1]).endswith("assistant\n<think>Hm.</think><tool_call>\n")


@pytest.mark.parametrize(
    "text",
    ["I use the <tool_call> tag all the time.", TAGGED.replace("weather", "climate"), "<tool_call>5</tool_call>"],
)
def test_text_that_names_no_tool_is_not_made_into_a_call(thinker, text):
    assert said(thinker, text, tools=TOOLS) == ("", text, [], "stop")


def test_json_that_only_looks_like_a_call():
    with speaking(*DIALECTS["llama3"][0]) as server:
        assert said(server, '{"name": "Bob"}', tools=TOOLS) == ("", '{"name": "Bob"}', [], "stop")
        options = {"tools": TOOLS, "response_format": {"type": "json_object"}}
        assert said(server, '{"name": "Bob"}', '{"name": "Ann"}', **options)[1] == '{"name": "Ann"}'
        assert server.prompts[-1] == server.prompts[-2]


def test_calls_in_xml_are_whole_and_typed():
    parameters = {"properties": {"city": {"$ref": "#/$defs/City"}, "days": {"enum": [1, 2]}}}
    tool = {"type": "function", "function": {"name": "weather", "parameters": parameters}}
    parameters["$defs"] = {"City": {"anyOf": [{"type": "object"}, {"type": "null"}]}}
    with speaking(RENDERED_XML) as server:
        nested = f"<tool_call>\n{XML}\n</tool_call>".replace("Zürich", '{"a": 1}')
        assert said(server, nested, tools=[tool])[2] == [("weather", '{"city": {"a": 1}, "days": 2}')]
        assert said(server, f"<tool_call>\n{XML[:40]}", CALL, tools=TOOLS)[2] == [CALLED]


def test_the_first_line_keeps_its_indent(thinker):
    assert said(thinker, "    a = 1")[1] == said(thinker, "<think>Hm.</think>\n\n    a = 1")[1] == "    a = 1"


def test_a_good_strict_call_is_made_once(thinker):
    assert said(thinker, TAGGED, tools=[STRICT])[2] == [CALLED]


def test_a_call_that_is_cut_short_is_not_lost(thinker):
    assert said(thinker, TAGGED, tools=TOOLS, max_tokens=20) == ("", TAGGED[:20], [], "length")


def test_a_schema_leaves_room_for_reasoning_and_for_calls(thinker):
    options = {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": PARAMETERS}}}
    assert said(thinker, "<think>Hm.</think>\nSure", ARGUMENTS, **options) == ("Hm.", ARGUMENTS, [], "stop")
    assert thinker.processor.decode(thinker.prompts[-1]).endswith("</think>\n")
    assert said(thinker, TAGGED + "Done", tools=TOOLS, **options) == ("", None, [CALLED], "tool_calls")
    assert said(thinker, "Sure", ARGUMENTS, tools=TOOLS, **options)[1] == ARGUMENTS
    assert said(thinker, "<think>Hm, hm", max_tokens=10, **options) == ("Hm,", "", [], "length")


@pytest.mark.parametrize(
    "options", [{"reasoning_effort": "none"}, {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}]
)
def test_reasoning_can_be_turned_off(thinker, options):
    for given in ({"reasoning_effort": "high"}, options):
        thinker.chat(max_tokens=1, **given)
    assert [thinker.processor.decode(each).endswith("[quick]") for each in thinker.prompts[-2:]] == [False, True]
