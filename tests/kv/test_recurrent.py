"""Models with recurrent state do with a cache whatever stock does, or refuse as stock refuses."""

import copy

import pytest
import tiny
import torch
import transformers
from tiny import assert_fused, error, exact, greedy

from ipex_lowbit import explain, optimize_model
from ipex_lowbit.backends.cpu import library

FAMILIES = ["qwen3.5", "lfm2-biased"]
REPETITIVE = {"input_ids": torch.tensor([[5, 6, 7, 8, 9] * 4 + [5, 6]])}
METHODS = {
    "beams": lambda family: (tiny.text(), {"num_beams": 3, "num_return_sequences": 2}),
    "lookup": lambda family: (REPETITIVE, {"prompt_lookup_num_tokens": 4}),
    "an assistant": lambda family: (tiny.text(1), {"assistant_model": tiny.build("llama")}),
    "a recurrent assistant": lambda family: (tiny.text(1), {"assistant_model": exact(family, low_bit="sym_int4")[0]}),
    "chunks": lambda family: (tiny.text(), {"prefill_chunk_size": 4}),
    "no cache": lambda family: (tiny.text(), {"use_cache": False}),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", FAMILIES)
def test_decoding_methods(family, method, backend):
    (model, stock), (given, options) = exact(family), METHODS[method](family)
    assert torch.equal(greedy(model, given, **options), greedy(stock, given, **options))
    assert_fused(model, backend)


@pytest.mark.parametrize("family", FAMILIES)
def test_cropping_a_cache_that_records_its_past(family, backend):
    (model, stock), ids = exact(family), tiny.text(2, 21, padded=False)["input_ids"]
    cache = transformers.DynamicCache(config=model.config)
    cache.activate_past_recording(recurrent_states_to_keep=4)
    model(ids[:, :12], cache=cache)
    model(torch.cat([ids[:, 12:14], ids[:, :3]], 1), cache=cache)
    cache.crop(-3)
    assert error(model(ids[:, 14:], cache=cache).logits, stock(ids).logits[:, 14:]) < 2e-5
    assert_fused(model, backend)


@pytest.mark.parametrize("family", FAMILIES)
def test_cropping_any_other_cache_is_refused_as_in_stock(family):
    messages = []
    for model in exact(family):
        cache = greedy(model, tiny.text(), 3, return_dict_in_generate=True).cache
        with pytest.raises(RuntimeError) as refusal:
            cache.crop(-2)
        messages.append(str(refusal.value))
    assert messages[0] == messages[1]


@pytest.mark.parametrize("family", ["qwen3-next", "lfm2", "lfm2-biased"])
def test_a_cache_goes_from_turn_to_turn_and_between_us_and_stock(family):
    """The second turn's padding lies in the middle of the rows."""
    (model, stock), turns, results = exact(family), [tiny.text(), tiny.text(3, 9)], []
    for first, second in ((stock, stock), (model, model), (stock, model), (model, stock)):
        output = greedy(first, turns[0], 5, return_dict_in_generate=True)
        mask = torch.cat([turns[0]["attention_mask"], torch.ones(3, 5).long(), turns[1]["attention_mask"]], 1)
        given = {"input_ids": torch.cat([output.sequences, turns[1]["input_ids"]], 1), "attention_mask": mask}
        options = {"cache": copy.deepcopy(output.cache), "return_dict_in_generate": True, "output_logits": True}
        results.append(torch.stack(greedy(second, given, 4, **options).logits))
    assert all(error(each, results[0]) < 2e-5 for each in results[1:])
    assert explain(model).decode_loop == "engine"
    assert_fused(model)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_result_does_not_depend_on_how_a_text_is_cut(family):
    model, ids = optimize_model(tiny.build(family)), tiny.text(1, 600)["input_ids"]
    cache = transformers.DynamicCache(config=model.config)
    parts = [model.model(part, cache=cache).last_hidden_state for part in ids.split([1, 2, 300, 297], 1)]
    whole = model.model(ids).last_hidden_state
    assert torch.equal(parts[0], whole[:, :1]) and error(torch.cat(parts, 1), whole) < 0.03
    first = model.model(ids).cache.layers[0]
    assert torch.equal(first.conv_states[0], cache.layers[0].conv_states[0])
    assert family != "qwen3.5" or torch.equal(first.recurrent_states[0], cache.layers[0].recurrent_states[0])


def test_an_interrupted_generation_leaves_a_cache_that_goes_on(monkeypatch):
    (model, stock), given, native, calls = exact("qwen3.5"), tiny.text(1), library.core().step, []
    expected, cache = greedy(stock, given), transformers.DynamicCache(config=model.config)

    def step(*arguments):
        calls.append(status := native(*arguments))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return status

    greedy(model, given, 1)
    monkeypatch.setattr(library.core(), "step", step)
    with pytest.raises(KeyboardInterrupt):
        greedy(model, given, cache=cache)
    assert cache.get_seq_length() == 23
    assert torch.equal(greedy(model, {"input_ids": expected[:, :24]}, 5, cache=cache), expected)


def test_a_cache_of_another_batch_is_refused():
    model = exact("qwen3.5")[0]
    with pytest.raises(ValueError, match="another model or batch"):
        model(tiny.text(2, 1)["input_ids"], cache=model(**tiny.text()).cache)
