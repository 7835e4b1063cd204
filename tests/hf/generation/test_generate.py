"""All of generate(), in each cache format. The oracle is the stock model over a cache of the same format."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import transformers
from tiny import assert_fused, error, exact, greedy

from ipex_lowbit import FallbackWarning, optimize_model
from ipex_lowbit.kv import KVLayer, LowBitCache

FORMATS = ["fp32", "fp16", "sym_int8", "fp8", "sym_int4"]
REPETITIVE = {"input_ids": torch.tensor([[5, 6, 7, 8, 9] * 4 + [5, 6]])}


@pytest.fixture(params=FORMATS)
def kv_cache(request):
    return request.param


@pytest.fixture
def model(kv_cache, backend):
    """It has a sliding layer and a full one."""
    model = exact("qwen2", kv_cache=kv_cache)[0]
    yield model
    assert_fused(model, backend)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "num_return_sequences": 2},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "do_sample": True},
        {"prefill_chunk_size": 5},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    ],
    ids=lambda options: "-".join(options) or "greedy",
)
def test_decoding_methods(model, kv_cache, options, monkeypatch):
    monkeypatch.setattr("ipex_lowbit.kv.layer.outlier_channels", lambda *args: None)
    outputs = []
    for each, extra in ((model, {}), (tiny.oracle(model), {"cache": LowBitCache(kv_cache, model.config)})):
        torch.manual_seed(3)
        outputs.append(greedy(each, tiny.text(), **options, **extra))
    assert torch.equal(*outputs)


def test_drafts_change_nothing(model, backend):
    expected = greedy(model, REPETITIVE, 20)
    assistant = optimize_model(tiny.build("qwen2"), "sym_int4", kv_cache="sym_int8")
    for options in ({"lookahead": 3}, {"prompt_lookup_num_tokens": 7}, {"assistant_model": assistant}):
        assert torch.equal(greedy(model, REPETITIVE, 20, **options), expected)
    assert_fused(assistant, backend)


def test_a_draft_pass_gives_the_very_bits_of_single_steps(kv_cache):
    model, ids = optimize_model(tiny.build("llama"), kv_cache=kv_cache), tiny.text(1, 262)["input_ids"]
    cache = model(ids[:, :254]).cache
    together = model(ids[:, 254:], cache=copy.deepcopy(cache), output_hidden_states=True).hidden_states[-2]
    alone = [
        model(token, cache=cache, output_hidden_states=True).hidden_states[-2] for token in ids[:, 254:].split(1, 1)
    ]
    assert torch.equal(together, torch.cat(alone, 1))


def test_lookahead_drafts_and_is_checked():
    model, passes = exact("llama")[0], []
    model.model.layers[0].register_forward_pre_hook(lambda module, args: passes.append(args[0].shape[1]))
    greedy(model, REPETITIVE, 20, lookahead=3)
    assert passes[0] == 22 + 3
    with pytest.raises(ValueError, match="lookahead"):
        greedy(model, REPETITIVE, lookahead=-1)


def test_embeddings_as_input(model):
    given = tiny.text()
    embedded = {
        "inputs_embeds": model.get_input_embeddings()(given["input_ids"]),
        "attention_mask": given["attention_mask"],
    }
    assert torch.equal(greedy(model, embedded), greedy(model, given)[:, -8:])


def test_continuing_and_copying_a_cache(model):
    given = tiny.text(1)
    expected, first = greedy(model, given, 12), greedy(model, given, 5, return_dict_in_generate=True)
    for cache in (copy.deepcopy(first.cache), first.cache):
        assert torch.equal(greedy(model, {"input_ids": first.sequences}, 7, cache=cache), expected)


def test_a_filled_stock_cache_is_converted(model, kv_cache):
    stock, ids = tiny.oracle(model), tiny.text(1)["input_ids"]
    cache = stock(ids[:, :15]).cache
    assert error(model(ids[:, 15:], cache=cache).logits, stock(ids).logits[:, 15:]) < {
        "fp32": 2e-5,
        "fp16": 1e-3,
        "sym_int8": 0.02,
    }.get(kv_cache, 0.2)
    assert all(type(layer) is KVLayer and layer.get_seq_length() == 21 for layer in cache.layers)


def test_streamers_stop_strings_and_pipelines(model):
    tokenizer = tiny.tokenizer()
    given = dict(tokenizer("Once upon", return_tensors="pt"))
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    answer = tokenizer.decode(greedy(model, given, streamer=streamer)[0, 9:])
    assert "".join(streamer) == answer
    stopped = greedy(model, given, min_new_tokens=0, stop_strings=[answer[2:4]], tokenizer=tokenizer)
    assert tokenizer.decode(stopped[0, 9:]) == answer[: answer.index(answer[2:4]) + 2]
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    assert (
        pipeline("Once upon", max_new_tokens=8, min_new_tokens=8, do_sample=False, return_full_text=False)[0][
            "generated_text"
        ]
        == answer
    )


def test_two_threads_get_what_they_would_alone(model):
    prompts = [tiny.text(2, 30), tiny.text(1, 17)] * 2
    expected = [greedy(model, each, 16) for each in prompts]
    with ThreadPoolExecutor(2) as pool:
        assert all(map(torch.equal, pool.map(lambda each: greedy(model, each, 16), prompts), expected))


def test_hidden_states_stay_fused_and_attentions_fall_back(kv_cache, backend):
    model = exact("qwen2", kv_cache=kv_cache, attention="eager")[0]
    fused = greedy(model, tiny.text(1), 3, output_hidden_states=True, return_dict_in_generate=True)
    assert len(fused.hidden_states[1]) == 3
    assert_fused(model, backend)
    with pytest.warns(FallbackWarning, match="attentions are requested"):
        slow = greedy(model, tiny.text(1), 3, output_attentions=True, return_dict_in_generate=True)
    assert torch.equal(slow.sequences, fused.sequences) and slow.attentions[2][1].shape == (1, 6, 1, 23)
    assert slow.cache.layers[0].codec is fused.cache.layers[0].codec


def test_a_static_cache_gives_right_results(backend):
    model, stock = exact("qwen2")
    with pytest.warns(FallbackWarning, match="not dynamic"):
        assert torch.equal(greedy(model, tiny.text(), cache_implementation="static"), greedy(stock, tiny.text()))


def test_mllama_in_each_format(kv_cache, backend, monkeypatch):
    monkeypatch.setattr("ipex_lowbit.kv.layer.outlier_channels", lambda *args: None)
    (model, stock), given = exact("mllama", kv_cache=kv_cache), tiny.inputs("mllama")
    output = greedy(model, given, num_beams=2, return_dict_in_generate=True)
    assert torch.equal(output.sequences, greedy(stock, given, num_beams=2, cache=LowBitCache(kv_cache, stock.config)))
    assert output.cache.layers[1].codec is output.cache.layers[0].codec
    assert_fused(model, backend)


def test_minimum_length_bars_the_end_token():
    model, stock = exact("llama")
    end = int(greedy(stock, tiny.text(1), 1)[0, -1])
    for options in ({"min_new_tokens": 0}, {"min_new_tokens": 3}, {"min_new_tokens": None, "min_length": 25}):
        assert torch.equal(*(greedy(each, tiny.text(1), eos_token_id=end, **options) for each in (model, stock)))
