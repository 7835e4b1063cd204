"""A description that differs from the stock forward is never used."""

import copy
from dataclasses import replace

import pytest
import tiny
import torch
import transformers
from tiny import assert_fused, error, greedy, result

from ipex_lowbit import FallbackWarning, explain, optimize_model
from ipex_lowbit.fusion import model as model_plans
from ipex_lowbit.fusion import verdicts
from ipex_lowbit.models import Block, describe, describes, registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTRY", {key: list(each) for key, each in registry._REGISTRY.items()})


def with_attention(**changes):
    return lambda block: replace(block, attention=replace(block.attention, op=replace(block.attention.op, **changes)))


def with_mlp(**changes):
    return lambda block: replace(block, mlp=replace(block.mlp, **changes))


MISTAKES = {
    "a scale": ("llama", with_attention(scale=0.17)),
    "causality": ("llama", with_attention(causal=False)),
    "a softcap": ("gemma2", with_attention(softcap=None)),
    "a norm of the keys": ("qwen3", with_attention(k_norm=None)),
    "a norm after the MLP": ("gemma3", with_mlp(post_norm=None)),
    "a gate that starts at zero": ("mllama", with_mlp(gate=None)),
    "the order": ("phi", lambda block: replace(block, parallel=False)),
    "the activation": ("llama", lambda b: with_mlp(op=replace(b.mlp.op, activation=torch.nn.GELU()))(b)),
    "swapped norms": ("llama", lambda b: with_mlp(pre_norm=b.attention.pre_norm)(b)),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_description_falls_back_and_says_why(mistake):
    family, spoil = MISTAKES[mistake]
    model = tiny.build(family, **{"attn_logit_softcapping": 50.0} if family == "gemma2" else {})
    layer = model.get_decoder().layers[1]
    right = registry.describer_of(layer)
    describes(type(layer))(lambda layer: spoil(right(layer)))
    for parameter in layer.parameters():
        parameter.mul_(1e-3)  # With these weights the mistake would hardly show.
    stock, given = copy.deepcopy(model), tiny.inputs(family)
    optimize_model(model, None)
    assert any("differs from its stock forward" in reason for reason in explain(model).unfused.values())
    with pytest.warns(FallbackWarning, match="differs from its stock forward"):
        assert error(result(model, given), result(stock, given)) < 2e-5


def test_a_setting_that_the_description_ignores():
    """The description holds while the multiplier is 1."""
    model = tiny.stir(transformers.GraniteForCausalLM(transformers.GraniteConfig(**tiny.TEXT, residual_multiplier=1.0)))
    describes(type(model.model.layers[0]))(registry.describer_of(tiny.build("llama").model.layers[0]))
    assert_fused(optimize_model(model, None))
    model.model.layers[1].residual_multiplier = 0.5
    assert list(explain(model).unfused) == ["model.layers.1"]


def test_a_forward_that_cannot_take_the_probe():
    class Demanding(transformers.models.llama.modeling_llama.LlamaDecoderLayer):
        def forward(self, hidden_states, secret):
            return hidden_states

    describes(Demanding)(registry.describer_of(tiny.build("llama").model.layers[0]))
    layer = optimize_model(Demanding(tiny.DECODERS["llama"](), 0))
    assert "fails on the probe" in explain(layer).unfused[""] and "secret" in explain(layer).unfused[""]


def test_alike_layers_share_a_proof_that_leaves_no_trace(monkeypatch):
    proved, prove, calls = [], verdicts.prove, []
    monkeypatch.setattr(verdicts, "prove", lambda layer: proved.append(layer) or prove(layer))
    model = optimize_model(tiny.build("llama", num_hidden_layers=6))
    model.model.layers[0].register_forward_hook(lambda *args: calls.append(args))
    before, random = tiny.snapshot(model), torch.get_rng_state()
    with torch.autocast("cpu"), torch.device("meta"):
        assert_fused(model)
    assert proved == list(model.model.layers[:2]) and not calls and torch.equal(random, torch.get_rng_state())
    tiny.assert_same_state(model, before)
    assert isinstance(describe(proved[0]), Block)


@pytest.mark.parametrize(
    "mistake", [{"embedding_scale": 1}, {"logit_softcap": 3.0}, {"rotary_types": ["full_attention"] * 2}]
)
def test_a_wrong_description_of_the_whole_model(mistake, monkeypatch):
    right = model_plans.describe_language_model
    monkeypatch.setattr(model_plans, "describe_language_model", lambda model: replace(right(model), **mistake))
    model, stock = tiny.exact("gemma3")
    assert torch.equal(greedy(model, tiny.text()), greedy(stock, tiny.text()))
    assert "differs from its stock forward" in explain(model).decode_loop_reason
