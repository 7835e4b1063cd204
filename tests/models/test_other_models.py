"""Architectures that have no description, each with a habit that once met packed weights badly."""

import copy

import pytest
import tiny
import torch
import transformers as tf
from tiny import error

from ipex_lowbit import LowBitConfig, dequantize, explain, optimize_model

SMALL = {"vocab_size": 101, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
# The config, and a module that must be packed.
MODELS = {
    "a subclass of Linear": (lambda: tf.FalconConfig(**SMALL), "transformer.h.0.mlp.dense_h_to_4h"),
    "Conv1D, and a mask in the model's dtype": (
        lambda: tf.OpenAIGPTConfig(**SMALL),
        "transformer.h.0.mlp.c_fc",
    ),
    "an initialiser that writes through data": (
        lambda: tf.YoutuConfig(**tiny.TEXT | {"num_key_value_heads": 6}),
        "model.embed_tokens",
    ),
    "scaled embeddings, filled in after loading": (
        lambda: tf.GemmaConfig(**tiny.TEXT, head_dim=16),
        "model.embed_tokens",
    ),
    "a scale that is a plain number": (
        lambda: tf.BioGptConfig(**SMALL, intermediate_size=96, scale_embedding=True),
        "biogpt.embed_tokens",
    ),
}


@pytest.mark.parametrize("habit", MODELS)
def test_optimizing_casting_loading_and_reloading(habit, tmp_path):
    (config, packed), ids = MODELS[habit], tiny.text(2, 9, padded=False)["input_ids"]
    stock = tiny.stir(tf.AutoModelForCausalLM.from_config(config()))
    for parameter in stock.parameters():
        parameter.copy_(parameter.half())
    stock.save_pretrained(tmp_path / "float")
    expected, model = stock(ids).logits.detach(), optimize_model(copy.deepcopy(stock), "fp16")
    model.save_pretrained(tmp_path / "packed")
    for each in (
        model,
        tf.AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=LowBitConfig("fp16")),
        tf.AutoModelForCausalLM.from_pretrained(tmp_path / "packed"),
    ):
        assert packed in explain(each).formats and error(each(ids, use_cache=False).logits, expected) < 2e-5
    assert error(dequantize(model)(ids).logits, expected) < 2e-5
    noise = error(stock.bfloat16()(ids).logits.detach(), expected)
    assert error(model.bfloat16()(ids).logits, expected) < 2 * noise


def test_an_embedding_with_a_vector_of_its_own():
    kind = tf.models.t5gemma2.modeling_t5gemma2.T5Gemma2TextScaledWordEmbedding
    stock, ids = tiny.stir(kind(9, 40, 0, embed_scale=3.0, eoi_token_index=7)).half().float(), torch.arange(9)
    table = optimize_model(copy.deepcopy(stock), "fp16")
    assert explain(table).formats == {"": "fp16"} and torch.equal(table(ids), stock(ids))
