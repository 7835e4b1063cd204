"""Real checkpoints that are small enough for every run. .ci/check-models has the larger ones."""

import pytest
import torch
import transformers
from skimage import data
from tiny import assert_fused, assert_same_state, error, snapshot

import ipex_lowbit
from ipex_lowbit import explain

pytestmark = pytest.mark.hub


def test_the_main_job():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    for model in (
        ipex_lowbit.AutoModelForCausalLM.from_pretrained(name, load_in_low_bit="sym_int8"),
        ipex_lowbit.optimize_model(transformers.AutoModelForCausalLM.from_pretrained(name), kv_cache="sym_int8"),
    ):
        assert "Paris" in tokenizer.decode(model.generate(**inputs, max_new_tokens=12)[0])
        assert_fused(model)


def loaded(kind, name, tmp_path, least_fraction, fused=True):
    """Also checks that it survives a save, and that quantizing while loading equals quantizing afterwards."""
    model = getattr(ipex_lowbit, kind).from_pretrained(name, load_in_low_bit="sym_int8")
    report = explain(model)
    assert report.quantized_fraction > least_fraction and report.fused_blocks == fused * report.total_blocks
    assert_same_state(
        ipex_lowbit.optimize_model(getattr(transformers, kind).from_pretrained(name, dtype=torch.float32), "sym_int8"),
        snapshot(model),
    )
    model.save_low_bit(tmp_path)
    assert_same_state(getattr(ipex_lowbit, kind).load_low_bit(tmp_path), snapshot(model))
    return model, transformers.AutoProcessor.from_pretrained(name)


def test_gpt2(tmp_path):
    model, tokenizer = loaded("AutoModelForCausalLM", "openai-community/gpt2", tmp_path, 0.99, fused=False)
    output = model.generate(
        **tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt"), max_new_tokens=3, do_sample=False
    )
    assert "Thursday, Friday" in tokenizer.decode(output[0])
    # The logits lie around -100, which would hide any error in their differences.
    stock = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    assert error(*(each(output).logits.log_softmax(-1) for each in (model, stock))) < 0.05


def test_t5(tmp_path):
    model, tokenizer = loaded("AutoModelForSeq2SeqLM", "google/flan-t5-small", tmp_path, 0.99, fused=False)
    output = model.generate(
        **tokenizer("Translate to German: The house is small.", return_tensors="pt"), max_new_tokens=10
    )
    assert "Haus" in tokenizer.decode(output[0])


def test_bert(tmp_path):
    model, tokenizer = loaded("AutoModelForMaskedLM", "google-bert/bert-base-uncased", tmp_path, 0.99)
    assert (
        transformers.pipeline("fill-mask", model, tokenizer=tokenizer)("The capital of France is [MASK].")[0][
            "token_str"
        ]
        == "paris"
    )


def test_whisper(tmp_path):
    model, processor = loaded("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny", tmp_path, 0.94)
    sound = processor(torch.arange(16000).mul(0.17).sin().numpy(), sampling_rate=16000, return_tensors="pt")
    start = torch.tensor([[50258, 50259, 50359, 50363]])
    stock = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    assert error(*(each(**sound, decoder_input_ids=start).logits for each in (model, stock))) < 0.05
    # The best tokens for a plain tone nearly tie, so each step's scores are compared, on the tokens that it chose.
    output = model.generate(**sound, max_new_tokens=4, language="en", return_dict_in_generate=True, output_scores=True)
    scores = torch.cat(output.scores)
    expected = stock(**sound, decoder_input_ids=output.sequences[:, :-1]).logits[0, -len(scores) :]
    assert len(scores) > 1 and error(scores[scores.isfinite()], expected[scores.isfinite()]) < 0.05


def test_vit():
    name = "google/vit-base-patch16-224"
    model = ipex_lowbit.optimize_model(transformers.AutoModelForImageClassification.from_pretrained(name))
    logits = model(**transformers.AutoImageProcessor.from_pretrained(name)(data.chelsea(), return_tensors="pt")).logits
    assert "cat" in model.config.id2label[int(logits.argmax())] and set(explain(model).formats.values()) == {"sym_int8"}
    assert_fused(model)


def test_an_embedder():
    from sentence_transformers import SentenceTransformer

    texts = ["A cat.", "The committee met on Tuesday to discuss the budget for the coming year.", "Rain is expected."]
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    expected = model.encode(texts, convert_to_tensor=True)
    got = ipex_lowbit.optimize_model(model, "sym_int8").encode(texts, convert_to_tensor=True)
    assert torch.cosine_similarity(got, expected).min() > 0.999 and error(got, expected) < 0.045
    assert_fused(model)
