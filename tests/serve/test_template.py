"""A conversation reaches the model whole, whatever its template refuses or leaves out."""

import pytest
from servers import tokenizer

from ipex_lowbit.prompts import Prompter
from ipex_lowbit.serve.chat import ChatBody
from ipex_lowbit.serve.chat.messages import template_messages
from ipex_lowbit.serve.chat.template import ChatTemplate

TOOLS = [{"type": "function", "function": {"name": "f"}}]
CALLS = (
    '{% for c in m.tool_calls or [] %}<tool_call>{"name": "{{ c.function.name }}", {{ c.function.arguments }}'
    "{% endfor %}"
)


def rendered(messages, refusal="false", calls=CALLS, special=()):
    own = tokenizer(
        "{% if tools %}{{ tools[0].function.description }}{% endif %}{% for m in messages %}"
        f"{{{{ raise_exception('No.') if {refusal} }}}}[{{{{ m.role }}}} {{{{ m.content }}}}{calls}]{{% endfor %}}",
        special,
    )
    given = template_messages(ChatBody.model_validate({"messages": messages}).messages, {})
    ids = ChatTemplate(Prompter(own)).inputs(given, TOOLS, True, {})["input_ids"][0]
    return own.decode(ids), [name for name in own.convert_ids_to_tokens(ids) if len(name) > 1]


@pytest.mark.parametrize(
    ("refusal", "expected"),
    [
        ("false", "[system 0\n1][user 2][system 3][user 4]"),
        ("m.role == 'system' and not loop.first", "[system 0\n1][user 2][user 3][user 4]"),
        ("(m.role == 'user') != (loop.index is odd)", "[user 0\n1\n2\n3\n4]"),
    ],
)
def test_system_messages_and_repeated_roles(refusal, expected):
    roles = ["system", "developer", "user", "system", "user"]
    assert (
        rendered([{"role": role, "content": str(number)} for number, role in enumerate(roles)], refusal)[0] == expected
    )


def history(*arguments, **fields):
    calls = [{"id": each, "function": {"name": "f", "arguments": each}} for each in arguments]
    results = [{"role": "tool", "tool_call_id": each, "content": f"R{number}"} for number, each in enumerate(arguments)]
    return [{"role": "user", "content": "Q"}, {"role": "assistant", "tool_calls": calls, **fields}, *results]


def test_a_template_that_takes_one_call_at_a_time():
    text, _ = rendered(history('{"a": 1}', '{"a":'), "(m.tool_calls or []) | length > 1")
    call = '[assistant <tool_call>{"name": "f", '
    assert text == f"""[user Q]{call}{{'a': 1}}][tool R0]{call}{{'malformed': '{{"a":'}}][tool R1]"""


def test_a_template_that_takes_no_reasoning_beside_text_and_a_call():
    messages = history("{}", content="Wait.", reasoning_content="Hm.")
    assert "Wait.<tool_call>" in rendered(messages, "m.tool_calls and m.content and m.reasoning_content")[0]


@pytest.mark.parametrize(
    ("special", "written"),
    [
        (["<|tool_call|>"], '<|tool_call|>[{"name": "f", "arguments": {"a": "<pad>"}}]'),
        (["<|tool_call_start|>", "<|tool_call_end|>"], '<|tool_call_start|>[f(a="<pad>")]<|tool_call_end|>'),
    ],
)
def test_calls_that_a_template_leaves_out_are_written_in_the_models_spelling(special, written):
    assert rendered(history('{"a": "<pad>"}'), calls="", special=special) == (
        f"[user Q][assistant {written}][tool R0]",
        special,
    )
