"""Fused families on real weights. pytest collects this file only when it is named, as .ci/check-models does."""

import argparse
import inspect
import pydoc_data.topics
import subprocess
from difflib import SequenceMatcher
from functools import partial

import pytest
import torch
import transformers
from scipy.io import wavfile
from scipy.signal import resample_poly
from skimage import data
from tiny import assert_fused, error, oracle, result

import ipex_lowbit
from ipex_lowbit import explain, optimize_model
from ipex_lowbit.measure.quality import compare, log_probabilities
from ipex_lowbit.measure.text import token_windows

TEXTS = [
    "The ferry leaves the harbour at seven in the morning, and reaches the island shortly before noon.",
    "Please bring a warm coat.",
]


@pytest.mark.parametrize("name", ["ibm-granite/granite-3.1-1b-a400m-instruct", "microsoft/phi-1_5"])
def test_a_decoder(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    given, stock = tokenizer(" ".join(TEXTS), return_tensors="pt"), transformers.AutoModelForCausalLM
    with torch.no_grad():
        expected = result(model := stock.from_pretrained(name, dtype=torch.float32), given)
    assert error(result(optimize_model(model, None), given), expected) < 1e-4
    assert_fused(model)
    model = ipex_lowbit.AutoModelForCausalLM.from_pretrained(name, load_in_low_bit="sym_int8")
    got, expected = result(model, given).log_softmax(-1), expected.log_softmax(-1)
    assert (expected.exp() * (expected - got)).sum(-1).mean() < 0.01
    output = model.generate(**tokenizer("Monday, Tuesday, Wednesday,", return_tensors="pt"), max_new_tokens=4)
    assert "Thursday" in tokenizer.decode(output[0]) and explain(model).decode_loop == "engine"
    assert_fused(model)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_rot4_about_halves_the_divergence(name):
    """The texts are the prose and the code of two modules of Python's standard library."""
    tokenizer, load = transformers.AutoTokenizer.from_pretrained(name), ipex_lowbit.AutoModelForCausalLM.from_pretrained
    texts = [
        token_windows(tokenizer, text, 512, 2)
        for text in (pydoc_data.topics.topics["types"], inspect.getsource(argparse)[4000:])
    ]
    stock = load(name, dtype=torch.float32)
    references = [[log_probabilities(stock, window) for window in windows] for windows in texts]
    found = {}
    for low_bit in ("sym_int4", "rot4"):
        model = load(name, load_in_low_bit=low_bit)
        found[low_bit] = torch.tensor([compare(model, *each).kl for each in zip(references, texts, strict=True)])
        assert_fused(model)
    print(name, found)
    assert (found["rot4"] < 0.6 * found["sym_int4"]).all()


@pytest.mark.parametrize(
    "name",
    [
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased",
        "sentence-transformers/all-mpnet-base-v2",
        "answerdotai/ModernBERT-base",
        "facebook/dinov2-small",
    ],
)
def test_an_encoder(name):
    if "dinov2" in name:
        given = transformers.AutoImageProcessor.from_pretrained(name)(data.chelsea(), return_tensors="pt")
    else:  # The first text is longer than ModernBERT's window.
        texts = [TEXTS[0] * 9, TEXTS[1]]
        given = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    model = optimize_model(transformers.AutoModel.from_pretrained(name, dtype=torch.float32), "fp16")
    assert error(result(model, given), result(oracle(model), given)) < 1e-4
    assert_fused(model)


def test_whisper_through_the_pipeline(tmp_path):
    subprocess.run(["espeak-ng", "-s", "140", "-w", tmp_path / "speech.wav", " ".join(TEXTS)], check=True)
    rate, samples = wavfile.read(tmp_path / "speech.wav")
    speech = resample_poly(samples / 2**15, 16000, rate).astype("float32")
    load = partial(transformers.pipeline, "automatic-speech-recognition", "openai/whisper-base")
    stock, exact, rounded = load(), load(), load()
    optimize_model(exact.model, None), optimize_model(rounded.model, "sym_int8")
    for options in ({}, {"return_timestamps": True}, {"generate_kwargs": {"num_beams": 1}}):
        expected = stock(speech, **options)
        assert exact(speech, **options) == expected and "morning" in expected["text"]
        # This voice leaves some words nearly tied, and rounding may tip one of them.
        words = (each["text"].split() for each in (rounded(speech, **options), expected))
        assert SequenceMatcher(None, *words).ratio() > 0.9
    for each in (exact, rounded):
        assert explain(each.model).decode_loop == "engine"
        assert_fused(each.model)
