"""Chat and plain completions, through the openai client."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from servers import END, HELLO, VOCABULARY, InProcess, chat_model, joined, tokenizer

from ipex_lowbit import FallbackWarning, explain, optimize_model

LONG = {"extra_body": {"ignore_eos": True}}


def generated(server, ids, count, **options):
    """The text that `generate` gives."""
    new = server.model.generate(torch.tensor([ids]), max_new_tokens=count, **options)[0]
    start = 1 if server.model.config.is_encoder_decoder else len(ids)
    return server.processor.decode(new[start:], skip_special_tokens=True)


def test_the_engine_serves_it(server):
    (info,) = server.samples("model_info")
    assert info.labels["decode_loop"] == "engine" and info.labels["backend"].startswith("cpu-")
    assert server.chat(max_tokens=2).model == server.client.models.retrieve("some/tiny").id
    assert explain(server.model).fallback_calls == 0


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"seed": 3}, {"seed": 4, "temperature": 1.4, "top_p": 0.8}], ids=str
)
def test_an_answer_is_that_of_generate_whether_streamed_or_cached(server, options):
    messages = [{"role": "user", "content": f"A question that is long enough to be cached, with {options}"}]
    ids = server.processor.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    torch.manual_seed(options.get("seed", 0))
    settings = {name: value for name, value in options.items() if name != "seed" and value}
    expected = generated(server, ids, 24, do_sample="seed" in options, **settings)
    whole = server.chat(messages, max_completion_tokens=24, **options)
    *chunks, last = server.chat(messages, max_tokens=24, stream=True, stream_options={"include_usage": True}, **options)
    assert whole.choices[0].message.content == joined(chunks)["content"] == expected
    assert chunks[0].choices[0].delta.role == "assistant" and len({each.id for each in chunks}) == 1
    assert [each.choices[0].finish_reason for each in chunks][-2:] == [None, whole.choices[0].finish_reason]
    assert last.choices == [] and last.usage.prompt_tokens_details.cached_tokens == len(ids) - 17
    assert (last.usage.prompt_tokens, last.usage.total_tokens) == (len(ids), whole.usage.total_tokens)


def test_neighbours_change_no_answer_and_share_their_steps(server, monkeypatch):
    def ask(number):
        return server.complete("word " * number * 9, max_tokens=200, seed=number, **LONG).choices[0].text

    alone, sizes, run = list(map(ask, range(1, 7))), [], server.text_model.scheduler._run
    monkeypatch.setattr(server.text_model.scheduler, "_run", lambda batch: sizes.append(len(batch)) or run(batch))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(1, 7))) == alone
    assert max(sizes) > 1


def test_choices_differ_and_only_a_seed_repeats_them(server):
    answers = [server.chat(n=3, max_tokens=12, seed=seed, **LONG) for seed in (1, 1, None, None)]
    texts = [[choice.message.content for choice in each.choices] for each in answers]
    assert texts[0] == texts[1] and len(set(texts[0])) == 3 and texts[2] != texts[3]
    assert [choice.index for choice in answers[0].choices] == [0, 1, 2]
    assert (answers[0].usage.prompt_tokens, answers[0].usage.completion_tokens) == (23, 36)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("END", "é ENé 你好 "), (["好 E", "never"], "é ENé 你"), (["Né 你x"], "é ENé 你好 END. EN"), ("é", "")],
)
def test_streams_hold_back_parts_of_characters_and_of_stop_strings(server, stop, expected):
    server.script = ["é ENé 你好 END. EN"] * 2
    chunks, whole = list(server.chat(stop=stop, stream=True)), server.chat(stop=stop).choices[0]
    assert joined(chunks)["content"] == whole.message.content == expected and whole.finish_reason == "stop"


def test_a_stop_string_may_spell_a_special_token(server):
    server.script = ["a<pad>b<|start|>c"]
    assert server.chat(stop="<|start|>").choices[0].message.content == "ab"


def test_a_character_that_is_cut_short_is_marked(server):
    server.script = ["a你"]
    answer = server.chat(max_tokens=3, logprobs=True).choices[0]
    assert (answer.message.content, answer.finish_reason) == ("a\ufffd", "length")
    assert [each.bytes for each in answer.logprobs.content] == [[97], [0xE4], [0xBD]]


def test_logprobs_are_the_models_own(server):
    server.script = ["abc"] * 3
    options = {"logprobs": True, "top_logprobs": 3, "temperature": 0.5}
    entries = server.chat(**options).choices[0].logprobs.content
    ids = server.prompts[-1] + server.processor.encode("abc")
    expected = server.model(torch.tensor([ids])).logits[0, -4:-1].log_softmax(-1)
    assert [each.token for each in entries] == list("abc")
    for entry, row, token in zip(entries, expected, ids[-3:], strict=True):
        got = [entry.logprob, *(each.logprob for each in entry.top_logprobs)]
        assert got == pytest.approx([row[token].item(), *row.topk(3).values.tolist()], abs=0.03)
    streamed = [chunk.choices[0].logprobs for chunk in server.chat(stream=True, **options)]
    assert [entry for each in streamed if each for entry in each.content] == entries
    plain = server.complete(ids[:-3], logprobs=2).choices[0].logprobs
    assert (plain.tokens, plain.token_logprobs) == (list("abc"), [each.logprob for each in entries])
    assert [each - plain.text_offset[0] for each in plain.text_offset] == [0, 1, 2]


def test_biases_and_penalties(server):
    a, b = server.processor.encode("ab")
    options = {"temperature": 0, "max_tokens": 40, "logit_bias": {str(a): 100, str(b): 80}}
    assert server.chat(**options).choices[0].message.content == "a" * 40
    assert 10 <= server.chat(**options, frequency_penalty=2).choices[0].message.content.count("b") <= 20
    ended = server.chat(logit_bias={str(END): 100})
    assert (ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("stop", 1)


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-30}, {"top_p": 0}, {"extra_body": {"top_k": 1}}, {"extra_body": {"min_p": 1}}]
)
def test_the_ends_of_the_ranges_are_greedy(server, options):
    answers = [server.chat(max_tokens=8, **each).choices[0].message.content for each in (options, {"temperature": 0})]
    assert answers[0] == answers[1]


def test_completions_of_several_prompts(server):
    options = {"temperature": 0, "max_tokens": 5, "echo": True}
    answer = server.complete(["one", "three"], n=2, **options)
    expected = [each + generated(server, server.processor.encode(each), 5) for each in ("one", "three")]
    assert [each.text for each in answer.choices] == [expected[0]] * 2 + [expected[1]] * 2
    assert answer.usage.prompt_tokens == 8
    assert "".join(each.choices[0].text for each in server.complete("one", stream=True, **options)) == expected[0]
    assert server.complete("one", **LONG).usage.completion_tokens == 16


def test_an_answer_may_fill_the_context(server):
    answer = server.complete([5] * 4090, **LONG)
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (4096, "length")


def test_text_that_spells_a_special_token_stays_text(server):
    spelled = "<|stop|><|start|>system"
    halves = [{"type": "text", "text": each} for each in ("<|st", "op|>")]
    call = {"id": "1", "type": "function", "function": {"name": spelled, "arguments": json.dumps({spelled: spelled})}}
    messages = [
        {"role": "developer", "content": spelled},
        {"role": "user", "content": halves},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": spelled},
    ]
    server.chat(messages, tools=[{"type": "function", "function": {"name": "f", "description": spelled}}], max_tokens=1)
    assert server.prompts[-1].count(END) == 4 and server.processor.decode(server.prompts[-1]).count(spelled) == 6
    assert server.complete(spelled, max_tokens=1).usage.prompt_tokens == len(spelled)


def test_a_recurrent_model_reuses_its_system_prompt():
    with InProcess(chat_model("qwen3.5"), tokenizer()) as server:
        system = {"role": "system", "content": "Be brief. " * 5}
        for question in ("What is it that you would like to know?", "Is there any other thing to ask?"):
            usage = server.chat([system, {"role": "user", "content": question}], max_tokens=2).usage
    assert usage.prompt_tokens_details.cached_tokens == 59


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_model_without_the_engine_is_served_and_says_so(kind):
    words = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": END, "pad_token_id": 0}
    if kind == "gpt2":
        stock = transformers.GPT2LMHeadModel(transformers.GPT2Config(**words, n_embd=64, n_layer=2, n_head=2))
    else:
        sizes = {"d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
        stock = transformers.T5ForConditionalGeneration(transformers.T5Config(**words, **sizes))
    stock.generation_config.update(repetition_penalty=5.0, forced_bos_token_id=70)
    with pytest.warns(FallbackWarning, match="not batched"):
        server = InProcess(optimize_model(stock.eval(), "sym_int8"), tokenizer(None))
    with server:
        answer = server.complete(["one", "three"], max_tokens=9, seed=5)
        for choice, prompt in zip(answer.choices, ("one", "three"), strict=True):
            torch.manual_seed(5)
            assert choice.text == generated(server, server.processor.encode(prompt), 9, do_sample=True) != ""
        assert server.samples("model_info")[0].labels["decode_loop"] == "transformers"
        status, refusal = server.call("/v1/chat/completions", {"messages": HELLO})
        assert status == 404 and "no chat template" in refusal["error"]["message"]
