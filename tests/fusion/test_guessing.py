"""A layer with no description is fused if a guess is proved, and never if the probe could miss what it does."""

import copy
from functools import partial

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers as tf
from tiny import assert_fused, error, greedy, result
from torch import nn
from transformers.models.llama import modeling_llama as llama

from ipex_lowbit import FallbackWarning, explain, optimize_model
from ipex_lowbit.fusion import verdicts

TEXT = tiny.TEXT | {"num_hidden_layers": 3}
GUESSED = {
    "norms after the branches": partial(tf.Olmo2Config, **TEXT),
    "a last layer without RoPE": partial(tf.SmolLM3Config, **TEXT, no_rope_layers=[1, 1, 0]),
    "neighbours in RoPE, and parallel branches": partial(tf.CohereConfig, **TEXT, use_qk_norm=False),
    "a window that the probe is too short for": partial(tf.Starcoder2Config, **TEXT, sliding_window=40),
    "experts": partial(tf.OlmoeConfig, **TEXT, num_experts=5, num_experts_per_tok=2),
    "a softcap that the probe hardly reaches": partial(
        tf.VaultGemmaConfig, **tiny.GEMMA, attn_logit_softcapping=30.0, attn_implementation="eager"
    ),
    "learnt positions": partial(tf.OPTConfig, **tiny.ENCODER, ffn_dim=100, word_embed_proj_dim=72),
}
REFUSED = {
    "clamp": partial(tf.OlmoConfig, **TEXT, clip_qkv=1000.0),
    "positions|a short probe": partial(tf.Ministral3Config, **TEXT, head_dim=12),
}


def pair(config):
    model = optimize_model(tiny.stir(tf.AutoModelForCausalLM.from_config(config)), "fp16", kv_cache="fp32")
    return model, tiny.oracle(model)


@pytest.mark.parametrize("name", GUESSED)
def test_an_unknown_family_runs_fused(name, backend):
    (model, stock), given = pair(GUESSED[name]()), tiny.text(3, 70)
    assert error(result(model, given), result(stock, given)) < 2e-5
    assert torch.equal(greedy(model, given, 4), greedy(stock, given, 4))
    assert_fused(model, backend)
    assert len(explain(model).guessed) == explain(model).total_blocks and "was guessed" in str(explain(model))


@pytest.mark.parametrize("reason", REFUSED)
def test_a_family_with_a_rule_that_shows_late_stays_stock(reason):
    report = explain(pair(REFUSED[reason]())[0])
    assert report.fused_blocks == 0 and not report.guessed
    assert all(any(word in why for word in reason.split("|")) for why in report.unfused.values())


def test_even_the_outputs_at_padding_are_stocks(backend):
    """Nothing says that an unknown model leaves them unread."""
    model, stock = pair(GUESSED["norms after the branches"](attn_implementation="eager"))
    assert error(model(**tiny.text()).logits, stock(**tiny.text()).logits) < 2e-5
    assert_fused(model, backend)


def test_a_layer_that_returns_its_cache_stays_stock():
    sizes = {f"{half}_{name}": 2 for half in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    config = tf.LEDConfig(**tiny.WORDS, **sizes, d_model=32, encoder_ffn_dim=8, decoder_ffn_dim=8, attention_window=4)
    assert not explain(optimize_model(tf.LEDModel(config).eval())).guessed


def test_a_described_family_is_not_guessed():
    assert not explain(optimize_model(tiny.build("llama"))).guessed


class Variant(llama.LlamaDecoderLayer):
    """Next month's llama. `twist(layer, update, position_ids)` changes what its MLP adds."""

    def forward(self, hidden_states, position_ids=None, **kwargs):
        hidden_states = hidden_states + self.self_attn(self.input_layernorm(hidden_states), **kwargs)[0]
        return hidden_states + self.twist(self.mlp(self.post_attention_layernorm(hidden_states)), position_ids)


def variant(twist):
    model, kind = tiny.build("llama", num_hidden_layers=3), type("Variant", (Variant,), {"twist": twist})
    for layer in model.model.layers:
        layer.__class__, layer.factor = kind, 0.5 + layer.self_attn.layer_idx
    stock = copy.deepcopy(model)
    return optimize_model(model, None), stock


def test_a_factor_that_differs_by_layer_is_found():
    model, stock = variant(lambda layer, y, positions: y * layer.factor)
    assert error(result(model, tiny.text()), result(stock, tiny.text())) < 2e-5
    assert_fused(model)


HIDDEN_RULES = {
    "a clamp": lambda layer, y, positions: y.clamp(-1e3, 1e3),
    "a clamp made of relus": lambda layer, y, positions: y - F.relu(y - 1e3),
    "a softcap": lambda layer, y, positions: (y / 1e4).tanh() * 1e4,
    "late positions": lambda layer, y, positions: y * (positions < 1000)[..., None],
    "a slow decay": lambda layer, y, positions: y * (1 - 1e-9 * positions[..., None]),
    "long texts": lambda layer, y, positions: y * (2 if y.shape[1] > 1000 else 1),
    "a branch on the values": lambda layer, y, positions: y * 2 if y.max() > 1e3 else y,
    "decoding alone": lambda layer, y, positions: y * 2 if y.shape[1] == 1 else y,
}


@pytest.mark.parametrize("rule", HIDDEN_RULES)
def test_what_the_probes_numbers_cannot_show_is_not_fused(rule):
    report = explain(variant(HIDDEN_RULES[rule])[0])
    assert report.fused_blocks == 0 and all("none was guessed" in why for why in report.unfused.values())


CLAMPING_PARTS = {
    "a norm's input": ("input_layernorm", lambda forward, x: forward(x.clamp(-1e3, 1e3))),
    "a norm's output": ("input_layernorm", lambda forward, x: forward(x).clamp(-1e3, 1e3)),
    "an activation": ("mlp.act_fn", lambda forward, x: forward(x).clamp(-1e4, 1e4)),
}


@pytest.mark.parametrize("place", CLAMPING_PARTS)
def test_a_clamp_inside_a_norm_or_an_activation_is_seen(place):
    (name, clamped), model = CLAMPING_PARTS[place], variant(lambda layer, y, positions: y)[1]
    kind = type(part := model.model.layers[1].get_submodule(name))
    part.__class__ = type("Clamping", (kind,), {"forward": lambda self, x: clamped(partial(kind.forward, self), x)})
    assert explain(optimize_model(model, None)).guessed == ["model.layers.0", "model.layers.2"]


def test_a_rule_in_one_layer_leaves_the_others_fused():
    model, stock = variant(lambda layer, y, positions: y.clamp(-0.1, 0.1) if layer.self_attn.layer_idx == 2 else y)
    assert torch.equal(greedy(model, tiny.text()), greedy(stock, tiny.text()))
    assert explain(model).guessed == ["model.layers.0", "model.layers.1"]


def test_a_deep_model_that_defeats_the_guess_is_probed_only_a_few_times(monkeypatch):
    probed, guess = [], verdicts.guess
    monkeypatch.setattr(verdicts, "guess", lambda layer: probed.append(layer) or guess(layer))
    model = pair(REFUSED["clamp"](num_hidden_layers=12))[0]
    assert 0 < len(set(probed)) <= 4 and all("clamp" in why for why in explain(model).unfused.values())


def test_a_guess_is_made_again_after_a_change():
    (model, stock), given = pair(GUESSED["norms after the branches"]()), tiny.text()
    result(model, given)
    for each in (model, stock):
        each.model.layers[0].self_attn.scaling *= 3
    assert error(result(model, given), result(stock, given)) < 2e-5
    assert_fused(model)
    for each in (model, stock):
        each.model.layers[1].mlp.act_fn = nn.Hardtanh(-0.5, 0.5)
    with pytest.warns(FallbackWarning, match="none was guessed"):
        assert error(result(model, given), result(stock, given)) < 2e-5


def test_what_is_recorded_inside_a_layer_is_still_returned():
    (model, stock), given = pair(GUESSED["experts"]()), tiny.text(padded=False)
    with pytest.warns(FallbackWarning, match="router logits"):
        got, expected = (each(**given, output_router_logits=True).router_logits for each in (model, stock))
    assert error(torch.stack(got), torch.stack(expected)) < 2e-5
