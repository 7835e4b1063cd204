"""Every described architecture against stock eager attention on the same weights."""

import copy

import pytest
import tiny
import torch
import transformers
from tiny import assert_fused, error, exact, greedy, result
from torch import nn

from ipex_lowbit import FallbackWarning, explain, optimize_model

EXACT = 2e-5  # Only float32's own rounding is left.


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_matches_stock(family, attention, backend):
    (model, stock), given = exact(family, attention=attention), tiny.inputs(family)
    assert error(result(model, given), result(stock, given)) < EXACT
    if model.can_generate():
        assert torch.equal(greedy(model, given), greedy(stock, given))  # phi3 crosses its longrope boundary here.
    assert_fused(model, backend)


@pytest.mark.parametrize("family", tiny.DECODERS)
def test_unpadded_text_needs_no_mask(family, backend):
    (model, stock), given = exact(family), tiny.text(2, 19, padded=False)
    assert error(result(model, given), result(stock, given)) < EXACT
    assert torch.equal(greedy(model, given), greedy(stock, given))
    assert_fused(model, backend)


@pytest.mark.parametrize(
    "family", ["llama-biased", "gemma3", "phi-qk-norm", "mllama", "siglip", "internvl-rms", "intern-vit"]
)
def test_every_parameter_of_a_layer_matters(family):
    """Otherwise the tests above could pass with it left out."""
    model, given = tiny.build(family, "eager"), tiny.inputs(family)
    expected = result(model, given)
    for name, parameter in model.named_parameters():
        # Softmax does not see a bias that all keys share.
        if (".layers." in f".{name}" or ".layer." in name) and not (
            name.endswith("k_proj.bias") and family == "siglip"
        ):
            kept = parameter.clone()
            parameter.fill_(parameter.ndim == 1 and "bias" not in name and "gate" not in name)
            assert error(result(model, given), expected) > 10 * EXACT, name
            parameter.copy_(kept)


@pytest.mark.parametrize("low_bit", ["sym_int4", "sym_int8", None])
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi", "mllama", "siglip", "internvl"])
def test_default_options(family, low_bit, backend):
    model, given = optimize_model(tiny.build(family), low_bit), tiny.inputs(family)
    assert error(result(model, given), result(tiny.oracle(model), given)) < (0.04 if low_bit else EXACT)
    assert_fused(model, backend)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gemma3", "phi", "mllama", "internvl-rms"])
def test_sixteen_bit_activations(family, dtype, backend):
    model, given = optimize_model(tiny.build(family), "fp16").to(dtype), tiny.inputs(family)
    got = result(model, tiny.on("cpu", given, dtype))
    assert error(got, result(tiny.oracle(model), given)) < 4 * torch.finfo(dtype).eps
    assert_fused(model, backend)


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi"])
def test_a_padded_batch_equals_its_rows_alone(family, backend):
    model, given = exact(family)[0], tiny.text()
    together = greedy(model, given)
    for row, (ids, mask) in enumerate(zip(*given.values(), strict=True)):
        assert torch.equal(greedy(model, {"input_ids": ids[mask.bool()][None]})[0, -8:], together[row, -8:])


@pytest.mark.parametrize("family", ["internvl", "intern-vit"])
def test_an_image_does_not_depend_on_its_batch(family):
    model, images = optimize_model(tiny.build(family), "sym_int8"), tiny.pixels(9, 3, 42, 49)
    assert torch.equal(model(images).last_hidden_state[4:5], model(images[4:5]).last_hidden_state)


def test_hidden_states_pooling_and_a_tower_cut_short(backend):
    towers = [each.vision_model for each in exact("siglip")]
    for _ in range(2):
        got, expected = (
            tower(tiny.pixels(2, 3, 42, 42), interpolate_pos_encoding=True, output_hidden_states=True)
            for tower in towers
        )
        assert error(torch.stack(got.hidden_states), torch.stack(expected.hidden_states)) < EXACT
        assert error(got.pooler_output, expected.pooler_output) < EXACT
        assert_fused(towers[0], backend)
        for tower in towers:
            tower.encoder.layers = tower.encoder.layers[:1]


def test_patch_embedding_is_a_matmul(monkeypatch):
    (model, stock), given = exact("internvl"), {"pixel_values": tiny.pixels(1, 3, 37, 44)}
    expected = result(stock, given)
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", None)
    assert error(result(model, given), expected) < EXACT


class TestMllama:
    def test_text_only_and_no_cache(self, backend):
        model, stock = exact("mllama")
        for given, use_cache in ((tiny.text(), True), (tiny.inputs("mllama"), False)):
            assert torch.equal(
                greedy(model, given, 4, use_cache=use_cache), greedy(stock, given, 4, use_cache=use_cache)
            )
        assert_fused(model, backend)

    def test_as_many_image_tokens_as_text_tokens_is_not_causal(self, backend):
        model, stock = exact("mllama")
        given = tiny.text(1, 20) | {"cross_attention_states": tiny.pixels(1, 20, 72)}
        assert error(result(model, given), result(stock, given)) < EXACT

    @pytest.mark.parametrize("new_images", ["none", "the new one", "both again"])
    def test_second_turn(self, new_images, backend):
        model, stock = exact("mllama")
        whole = tiny.text(2, 21, padded=False) | tiny.mllama_images(2, 21, (0,) if new_images == "none" else (0, 14))
        cache = model(input_ids=whole["input_ids"][:, :12], **tiny.mllama_images(2, 12, (0,))).cache
        second = {
            "input_ids": whole["input_ids"][:, 12:],
            "cross_attention_mask": whole["cross_attention_mask"][:, 12:],
        }
        if new_images != "none":
            first = new_images == "the new one"
            second |= {
                name: whole[name][:, first:] for name in ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask")
            }
        assert error(model(**second, cache=cache).logits, stock(**whole).logits[:, 12:]) < EXACT
        assert_fused(model, backend)

    def test_cropping_leaves_the_image(self):
        model, given = exact("mllama")[0], tiny.inputs("mllama")
        cache = model(**given).cache
        cache.crop(-3)
        assert [layer.keys.shape[2] for layer in cache.layers] == [18, 40, 18]

    def test_decoding_never_expands_a_quantized_cache(self, monkeypatch):
        model = exact("mllama", kv_cache="sym_int8")[0]
        monkeypatch.setattr("ipex_lowbit.state.codecs.QuantizedCodec.decode", None)
        assert greedy(model, tiny.inputs("mllama")).shape == (3, 29)

    def test_the_stock_forward_is_not_causal_either(self):
        model, stock = exact("mllama")
        model.model.language_model.layers[1].mlp.register_forward_hook(lambda *args: None)
        given = tiny.text(1, 20) | {"cross_attention_states": tiny.pixels(1, 20, 72)}
        with pytest.warns(FallbackWarning):
            assert error(result(model, given), result(stock, given)) < EXACT


def test_an_unknown_activation_falls_back():
    model = optimize_model(tiny.build("llama", hidden_act="mish"), "fp16", kv_cache="fp32")
    with pytest.warns(FallbackWarning, match="Mish"):
        assert error(result(model, tiny.text()), result(tiny.oracle(model), tiny.text())) < EXACT
    assert explain(model).fused_blocks == 0 and "activation MishActivation" in str(explain(model))


def test_look_alikes_are_not_fused():
    llama = transformers.models.llama.modeling_llama
    model = tiny.build("llama", num_hidden_layers=3)
    model.model.layers[0].__class__ = type("LlamaDecoderLayer", (llama.LlamaDecoderLayer,), {})
    model.model.layers[1].mlp.__class__ = type(
        "Doubled", (llama.LlamaMLP,), {"forward": lambda self, x: 2 * llama.LlamaMLP.forward(self, x)}
    )
    model.model.layers[2].input_layernorm.__class__ = type(
        "Loose", (llama.LlamaRMSNorm,), {"forward": lambda self, x: x * self.weight}
    )
    stock = copy.deepcopy(model)
    with pytest.warns(FallbackWarning):
        assert error(result(optimize_model(model, None), tiny.text()), result(stock, tiny.text())) < EXACT
    assert (explain(model).fused_blocks, explain(model).total_blocks) == (0, 3)
