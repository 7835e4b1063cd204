"""Every described architecture against stock eager attention on the same weights."""

import copy
import re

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
    "family",
    [
        *("llama-biased", "gemma3", "phi-qk-norm", "mllama", "siglip", "internvl-rms", "intern-vit", "granite-moe"),
        *("gpt-oss", "qwen3.5-moe", "lfm2-biased", "gemma4", "gemma4-moe", "qwen3-vl", "mpnet", "dinov2", "whisper"),
    ],
)
def test_every_parameter_of_a_layer_matters(family):
    """Otherwise the tests above could pass with it left out."""
    model, given = tiny.build(family, "eager"), tiny.inputs(family)
    expected = result(model, given)
    for name, parameter in model.named_parameters():
        # Without RoPE, softmax does not see a bias that all keys share.
        is_idle = name.endswith(("k_proj.bias", "k.bias")) and family in ("siglip", "mpnet", "dinov2")
        if re.search(r"(layers?|blocks)\.", name) and not is_idle:
            kept = parameter.clone()
            parameter.fill_(parameter.ndim == 1 and "bias" not in name and "gate" not in name)
            assert error(result(model, given), expected) > 10 * EXACT, name
            parameter.copy_(kept)


@pytest.mark.parametrize("low_bit", ["sym_int4", "sym_int8", None])
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi", "mllama", "siglip", "internvl", "bert", "whisper"])
def test_default_options(family, low_bit, backend):
    model, given = optimize_model(tiny.build(family), low_bit), tiny.inputs(family)
    assert error(result(model, given), result(tiny.oracle(model), given)) < (0.04 if low_bit else EXACT)
    assert_fused(model, backend)


OTHER_CONFIGURATIONS = [
    ("mixtral", {"num_experts_per_tok": 5, "hidden_act": "gelu", "router_jitter_noise": 0.1}),
    ("qwen3-moe", {"norm_topk_prob": True, "attention_bias": True, "num_experts": 130, "num_experts_per_tok": 8}),
    ("gpt-oss", {"swiglu_limit": 7.0, "attention_bias": False, "num_experts_per_tok": 1}),
    ("qwen3.5", {"linear_conv_kernel_dim": 1, "linear_num_key_heads": 1, "linear_value_head_dim": 5}),
    ("qwen3-next", {"norm_topk_prob": False, "decoder_sparse_step": 2, "linear_num_value_heads": 6}),
    ("lfm2", {"conv_L_cache": 2, "layer_types": ["full_attention", "conv", "conv"]}),
    ("gemma4", {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 3}),
    ("bert", {"chunk_size_feed_forward": 7, "hidden_act": "gelu_new"}),
    ("modernbert", {"attention_bias": True, "mlp_bias": True, "norm_bias": True, "local_attention": 5}),
    ("whisper", {"scale_embedding": True, "activation_function": "relu"}),
]


@pytest.mark.parametrize(("family", "changes"), OTHER_CONFIGURATIONS)
def test_other_configurations_with_float_weights(family, changes):
    stock, given = tiny.build(family, "eager", **changes), tiny.inputs(family)
    model = optimize_model(tiny.build(family, **changes), None)
    assert error(result(model, given), result(stock, given)) < EXACT
    assert not model.can_generate() or torch.equal(greedy(model, given, 4), greedy(stock, given, 4))
    assert_fused(model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gemma3", "phi", "mllama", "internvl-rms", "lfm2", "modernbert"])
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


@pytest.mark.parametrize("family", ["siglip", "siglip2"])
def test_the_pooling_head_projects_no_token(family, monkeypatch):
    (model, stock), given = exact(family), tiny.inputs(family)
    pooled = "image_embeds" if family == "siglip" else "pooler_output"
    expected = stock(**given)[pooled]
    monkeypatch.setattr(nn.functional, "multi_head_attention_forward", None)
    assert error(model(**given)[pooled], expected) < EXACT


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


class TestGemma4:
    def test_the_multimodal_model_runs_on_the_engine(self):
        tokens = {"image_token_id": 97, "video_token_id": 98, "audio_token_id": 99}
        config = transformers.Gemma4Config(text_config=tiny.GEMMA4_SHARED, **tokens)
        model = optimize_model(tiny.stir(transformers.Gemma4ForConditionalGeneration(config)), "fp16", kv_cache="fp32")
        given, forced = tiny.text(), {"sequence_bias": [[[97], 3.0]], "no_repeat_ngram_size": 2}
        given["input_ids"].clamp_(max=96)
        got = greedy(model, given, **forced)
        assert torch.equal(got, greedy(tiny.oracle(model), given, **forced))
        assert (got[:, :-1] == 97).any() and explain(model).decode_loop == "engine"  # It is read as padding.

    @pytest.mark.parametrize("hooked", [1, 3])
    def test_keys_are_shared_between_a_fused_layer_and_a_stock_one(self, hooked):
        model, stock = exact("gemma4")
        model.model.layers[hooked].mlp.register_forward_hook(lambda *args: None)
        with pytest.warns(FallbackWarning, match="hook"):
            assert torch.equal(greedy(model, tiny.text()), greedy(stock, tiny.text()))

    @pytest.mark.parametrize("options", [{"num_beams": 2}, {"use_cache": False}, {"prompt_lookup_num_tokens": 3}])
    def test_other_ways_to_decode(self, options, backend):
        (model, stock), given = exact("gemma4"), {"input_ids": torch.tensor([[5, 6, 7, 8, 9] * 4])}
        assert torch.equal(greedy(model, given, **options), greedy(stock, given, **options))
        assert_fused(model, backend)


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
