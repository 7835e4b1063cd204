"""The text encoders skip the padding at the end of each row, and no other token."""

import copy
import inspect
import pickle
from functools import partial

import pytest
import tiny
import torch
import transformers
from tiny import assert_fused, error, exact, result

from ipex_lowbit import LowBitConfig, optimize_model
from ipex_lowbit.backends.cpu import library


@pytest.fixture
def computed(monkeypatch):
    """The tokens of each native step."""
    native, counts = library.core().step, []

    def step(threads, stack, step, resume):
        counts.append(sum(step.sequences[row].tokens for row in range(step.sequence_count)))
        return native(threads, stack, step, resume)

    monkeypatch.setattr(library.core(), "step", step)
    return counts


@pytest.mark.parametrize("family", tiny.ENCODERS)
def test_padding_is_not_computed(family, computed):
    (model, stock), given = exact(family), tiny.inputs(family)
    given["input_ids"].masked_fill_(given["attention_mask"] == 0, model.config.pad_token_id)
    got, expected = model(*given.values()), stock(**given)
    assert computed == [given["attention_mask"].sum()] * 2
    real = given["attention_mask"].bool()
    assert got.last_hidden_state.isfinite().all()
    assert error(got.last_hidden_state[real], expected.last_hidden_state[real]) < 2e-5
    assert "pooler_output" not in expected or error(got.pooler_output, expected.pooler_output) < 2e-5


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert"])
def test_hidden_tokens_that_are_not_trailing_padding_are_computed(family, backend):
    """Left padding, a hole in the mask, and the mask tokens with which ColBERT fills a query."""
    (model, stock), given = exact(family), tiny.text(3, 21, padded=False)
    mask = given["attention_mask"]
    mask[0, :3] = mask[1, 9:11] = mask[2, -3:] = 0
    given["input_ids"][0, :3] = model.config.pad_token_id
    assert error(*(each(**given).last_hidden_state for each in (model, stock))) < 2e-5
    assert_fused(model, backend)


def test_an_answer_span_keeps_its_logits_at_the_padding():
    stock = tiny.stir(transformers.BertForQuestionAnswering(tiny.ENCODERS["bert"]()))
    model, given = optimize_model(stock, "fp16"), tiny.inputs("bert")
    assert error(model(**given).start_logits, tiny.oracle(model)(**given).start_logits) < 2e-5
    assert_fused(model)


def test_a_text_does_not_depend_on_its_batch():
    model, given = optimize_model(tiny.build("bert"), "sym_int8"), tiny.inputs("bert")
    alone = model(given["input_ids"][1:2, :17]).last_hidden_state
    assert torch.equal(model(**given).last_hidden_state[1:2, :17], alone)


def test_hidden_states_and_embeddings_as_input():
    (model, stock), given = exact("roberta"), tiny.inputs("roberta")
    given, real = (
        {"inputs_embeds": tiny.pixels(3, 21, 72), "attention_mask": given["attention_mask"]},
        given["attention_mask"] > 0,
    )
    got, expected = (torch.stack(each(**given, output_hidden_states=True).hidden_states) for each in (model, stock))
    assert error(got[:, real], expected[:, real]) < 2e-5
    assert_fused(model)


def test_bert_as_a_decoder_with_cross_attention(backend):
    model = optimize_model(tiny.build("bert", is_decoder=True, add_cross_attention=True), "fp16", kv_cache="fp32")
    for given in (tiny.inputs("bert"), tiny.inputs("bert") | {"encoder_hidden_states": tiny.pixels(3, 21, 72)}):
        assert error(result(model, given), result(tiny.oracle(model), given)) < 2e-5
    assert_fused(model, backend)


def test_it_is_still_an_ordinary_model(computed):
    (model, stock), given = exact("bert"), tiny.inputs("bert")
    assert inspect.signature(model.forward) == inspect.signature(stock.forward) and "forward" not in vars(stock)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert error(result(twin, given), result(stock, given)) < 2e-5
    assert computed == [given["attention_mask"].sum()] * 4
    for made in (torch.compile(model, backend="eager"), torch.export.export(model, (), given).module()):
        assert error(result(made, given), result(stock, given)) < 2e-5


@pytest.mark.parametrize("low_bit", ["fp16", None])
def test_a_file_whose_tensors_lie_at_odd_bytes(low_bit, tmp_path):
    """Early safetensors files, such as roberta-base's, have a header of any length."""
    (stock := tiny.build("roberta")).save_pretrained(tmp_path)
    data = (tmp_path / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    (tmp_path / "model.safetensors").write_bytes((end - 6).to_bytes(8, "little") + data[8:end] + b"  " + data[end:])
    load, given = partial(transformers.AutoModel.from_pretrained, tmp_path), tiny.inputs("roberta")
    assert any(each.data_ptr() % 4 for each in load().parameters())
    for model in (optimize_model(load(), low_bit), load(quantization_config=LowBitConfig(low_bit))):
        assert error(result(model, given), result(stock, given)) < 2e-3
        assert_fused(model)


def test_sentence_transformers(tmp_path, computed):
    from sentence_transformers import SentenceTransformer

    tiny.build("bert").save_pretrained(tmp_path)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template, tokenizer.pad_token = None, "<s>"  # It pads with 1, where the config says 0.
    tokenizer.save_pretrained(tmp_path)
    texts, model = ["a", "a longer text", "the longest text of all"], SentenceTransformer(str(tmp_path), device="cpu")
    expected = model.encode(texts, convert_to_tensor=True)
    assert optimize_model(model, "fp16") is model
    assert error(model.encode(texts, convert_to_tensor=True), expected) < 2e-3
    assert computed == [sum(map(len, texts))] * 2
    assert_fused(model)
