"""Embeddings are those of sentence-transformers."""

import json

import numpy as np
import openai
import pytest
import tiny
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from servers import InProcess

from ipex_lowbit import AutoModel, optimize_model
from ipex_lowbit.hf.sentence_files import find_sentence_files
from ipex_lowbit.serve import embeddings

TEXTS = ["a cat", "A rather longer text, to which the others are padded.", "b"]


def embed(server, texts, **options):
    answer = server.client.embeddings.create(model=server.name, input=texts, **options)
    return np.array([each.embedding for each in answer.data])


def saved(folder, family, mode, chat_template=None, **settings):
    tiny.build(family).save_pretrained(folder / "base")
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder / "base")
    pooling = Pooling(72, mode)
    modules = [Transformer(str(folder / "base")), pooling, Dense(pooling.get_embedding_dimension(), 8)]
    stock = SentenceTransformer(modules=modules, device="cpu", **settings)
    stock.save(str(folder), create_model_card=False)
    return stock


def serving(folder):
    model = AutoModel.from_pretrained(folder, load_in_low_bit="fp16")
    return InProcess(model, tiny.tokenizer(), find_sentence_files(str(folder)))


@pytest.mark.parametrize(
    ("family", "mode", "settings"),
    [
        ("bert", ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"), {}),
        ("qwen3", "lasttoken", {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}),
    ],
)
def test_the_models_own_modules_pool(tmp_path, monkeypatch, family, mode, settings):
    expected = saved(tmp_path, family, mode, **settings).encode(TEXTS, normalize_embeddings=True)
    monkeypatch.setattr(embeddings, "_TOKENS_PER_BATCH", 130)
    with serving(tmp_path) as server:
        np.testing.assert_allclose(embed(server, TEXTS), expected, rtol=0, atol=3e-3)
        tiny.assert_fused(server.model)


def test_what_cannot_be_followed_is_named(tmp_path):
    saved(tmp_path, "bert", "mean", tiny.tokenizer().chat_template)
    with pytest.raises(ValueError, match="chat template"):
        serving(tmp_path)
    (tmp_path / "sentence_bert_config.json").unlink()
    (tmp_path / "modules.json").write_text(json.dumps([{"path": "", "type": "some.LSTM"}]))
    with pytest.raises(ValueError, match="LSTM"):
        serving(tmp_path)


def test_formats_and_limits():
    model = optimize_model(tiny.build("roberta", max_position_embeddings=64), "sym_int8")
    with InProcess(model, tiny.tokenizer()) as server:
        vectors = embed(server, TEXTS)
        assert vectors.shape == (3, 72) and np.array_equal(vectors, embed(server, TEXTS, encoding_format="float"))
        assert np.array_equal(embed(server, server.processor.encode("b")), embed(server, "b"))
        front = vectors[:, :5] / np.linalg.norm(vectors[:, :5], axis=1, keepdims=True)
        np.testing.assert_allclose(embed(server, TEXTS, dimensions=5), front, atol=1e-6)
        assert server.client.embeddings.create(model=server.name, input=["</s>", "a" * 63]).usage.total_tokens == 67
        for texts, options, param in (
            (["a", "a" * 64], {}, "input[1]"),
            (["a", ""], {}, "input[1]"),
            ([[101]], {}, "input[0]"),
            (["a"] * 2049, {}, "input"),
            ("a", {"dimensions": 73}, "dimensions"),
        ):
            with pytest.raises(openai.BadRequestError) as refusal:
                embed(server, texts, **options)
            assert refusal.value.param == param
        with pytest.raises(openai.NotFoundError, match="Use /v1/embeddings"):
            server.chat()


def test_a_model_that_suits_no_route():
    with pytest.raises(ValueError, match="neither generates"):
        InProcess(optimize_model(tiny.build("vit")), tiny.tokenizer())
