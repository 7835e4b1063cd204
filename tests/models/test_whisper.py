"""Both halves of Whisper, under its own `generate`."""

import pytest
import tiny
import torch
from tiny import assert_fused, error, exact

from ipex_lowbit import explain

SOUND = {"input_features": tiny.pixels(3, 8, 40)}
EVERYTHING = {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": 9}


@pytest.mark.parametrize(
    ("options", "loop"),
    [
        ({}, "engine"),
        ({"suppress_tokens": list(range(3, 50)), "begin_suppress_tokens": list(range(50, 90))}, "engine"),
        ({"decoder_input_ids": torch.tensor([[1, 7, 9]] * 3), "temperature": 0.8}, "engine"),
        ({"num_beams": 3}, "transformers"),
        ({"num_beams": 2, "suppress_tokens": [*range(3, 50), 999], "begin_suppress_tokens": [60, 70]}, "transformers"),
    ],
)
def test_generate(options, loop, backend):
    (model, stock), outputs = exact("whisper"), []
    for each in (model, stock):
        torch.manual_seed(0)
        outputs.append(each.generate(**SOUND, **EVERYTHING, **options))
    assert torch.equal(outputs[0].sequences, outputs[1].sequences)
    got, expected = (torch.stack(each.scores) for each in outputs)
    assert torch.equal(got.isfinite(), allowed := expected.isfinite()) and error(got[allowed], expected[allowed]) < 2e-5
    assert explain(model).decode_loop == loop
    assert_fused(model, backend)


def test_the_tokens_that_the_core_chooses_obey_the_bans():
    model, stock = exact("whisper")
    banned = stock.generate(**SOUND, max_new_tokens=9).unique().tolist()
    got, expected = (each.generate(**SOUND, max_new_tokens=9, suppress_tokens=banned) for each in (model, stock))
    assert torch.equal(got, expected) and not torch.isin(got, torch.tensor(banned[1:])).any()
    assert explain(model).decode_loop == "engine"


def test_a_text_may_fill_every_position():
    model, stock = exact("whisper")
    assert torch.equal(*(each.generate(**SOUND, max_length=64, suppress_tokens=[2]) for each in (model, stock)))
    assert explain(model).decode_loop == "engine"


def test_decoding_by_hand_with_a_cache(backend):
    (model, stock), given = exact("whisper"), tiny.inputs("whisper")
    ids, sound = given["decoder_input_ids"], {"encoder_outputs": model.model.encoder(given["input_features"])}
    cache = model(**sound, decoder_input_ids=ids[:, :3]).cache
    assert error(model(**sound, decoder_input_ids=ids[:, 3:], cache=cache).logits, stock(**given).logits[:, 3:]) < 2e-5
    assert_fused(model, backend)


def test_rows_that_hear_the_same_sound_share_its_keys_until_one_changes(backend):
    (model, stock), ids = exact("whisper"), tiny.text(4, 5, padded=False)["input_ids"]
    sound = {"encoder_outputs": (model.model.encoder(SOUND["input_features"])[0][[0, 1, 1, 1]],)}
    caches = [each(**sound, decoder_input_ids=ids[:, :3]).cache for each in (model, stock)]
    addresses = [state.buffers[0].data_ptr() for state in caches[0].cross_attention_cache.layers[0].states]
    assert addresses[0] != addresses[1] == addresses[2] == addresses[3]
    for cache in caches:
        cache.reorder_cache(torch.tensor([2, 0, 0, 1]))
        cache.cross_attention_cache.update(*tiny.pixels(2, 4, 2, 3, 36), 0)
        cache.cross_attention_cache.layers[1].values[3].neg_()
    logits = (
        each(**sound, decoder_input_ids=ids[:, 3:], cache=one).logits
        for each, one in zip((model, stock), caches, strict=True)
    )
    assert error(*logits) < 2e-5
    assert_fused(model, backend)
