"""A plain forward builds no causal, sliding or padding mask, and gives what the stock masks would."""

from itertools import pairwise

import pytest
import tiny
import torch
import transformers
from tiny import assert_fused, error, exact, result
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.llama import modeling_llama

from ipex_lowbit import FallbackWarning, dequantize, optimize_model
from ipex_lowbit.fusion import call
from ipex_lowbit.models import Block, Branch, Norm, describes, registry
from ipex_lowbit.models.llama import gated_mlp, self_attention


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        made = func(*args, **kwargs or {})
        self.elements = max([self.elements, *(each.numel() for each in tree_leaves(made) if torch.is_tensor(each))])
        return made


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3", "phi"])
def test_no_tensor_has_tokens_by_tokens(family, attention, backend):
    model, given = exact(family, attention=attention)[0], tiny.text(2, 3000)
    given["attention_mask"][0, -100:] = 0
    with LargestTensor() as largest:
        model(**given, logits_to_keep=1)
    assert largest.elements < 3000**2 / 2
    assert_fused(model, backend)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_hidden_tokens_anywhere(family, use_cache, backend):
    """Every position that sees a key is as in stock, also one that is itself hidden."""
    (model, stock), ids = exact(family), tiny.text(4, 300, padded=False)["input_ids"]
    mask = (torch.rand(4, 300) < 0.7) | (torch.arange(300) % 5 == 0)
    mask[1, :100] = mask[2, -4:] = mask[3] = False
    sees = mask.cumsum(1) > 0
    expected = stock(ids, attention_mask=mask).logits
    if use_cache:
        cache, ends = transformers.DynamicCache(config=model.config), (0, 30, 31, 120, 280, 283, 300)
        parts = [model(ids[:, a:b], attention_mask=mask[:, :b], cache=cache).logits for a, b in pairwise(ends)]
    else:
        parts = [model(ids, attention_mask=mask.long(), use_cache=False).logits]
    got = torch.cat(parts, 1)
    assert got.isfinite().all() and error(got[sees], expected[sees]) < 2e-5
    assert_fused(model, backend)


def test_a_call_that_is_all_padding(backend):
    model = exact("llama")[0]
    output = model(torch.ones(2, 3, dtype=torch.long), attention_mask=torch.zeros(2, 3))
    assert output.logits.isfinite().all() and output.cache.get_seq_length(1) == 3
    assert_fused(model, backend)


def test_hidden_states_are_not_overwritten():
    (model, stock), given = exact("qwen2"), tiny.text()
    embeddings = model.get_input_embeddings()(given["input_ids"])
    kept, real = embeddings.clone(), given["attention_mask"].bool()
    model(inputs_embeds=embeddings, attention_mask=real)
    got, expected = (torch.stack(each(**given, output_hidden_states=True).hidden_states) for each in (model, stock))
    assert error(got[:, real], expected[:, real]) < 2e-5 and torch.equal(embeddings, kept)


@pytest.mark.parametrize("number", [0, 1])
def test_a_layer_that_falls_back_gets_its_stock_mask(number):
    (model, stock), given = exact("qwen2"), tiny.text()
    model.model.layers[number].mlp.register_forward_hook(lambda *args: None)
    with pytest.warns(FallbackWarning):
        assert error(result(model, given), result(stock, given)) < 2e-5
        assert torch.equal(tiny.greedy(model, given), tiny.greedy(stock, given))


@pytest.mark.parametrize("name", ["model", "model.layers.1"])
def test_a_hook_sees_the_stock_mask(name):
    seen = []
    for model in exact("llama"):
        model.set_attn_implementation("sdpa")
        model.get_submodule(name).register_forward_pre_hook(
            lambda module, args, kwargs: seen.append(kwargs["attention_mask"]), with_kwargs=True
        )
        model(**tiny.text())
    assert torch.equal(*seen)


def test_other_masks_than_the_causal_one(monkeypatch):
    model, given = exact("llama")[0], tiny.text()
    stock, before = dequantize(model), result(model, given)
    packed = {"input_ids": given["input_ids"][:1], "position_ids": torch.arange(21)[None] % 8}
    assert error(*(result(each, packed, use_cache=False) for each in (model, stock))) < 2e-5
    assert error(*(result(each, given, is_causal=False) for each in (model, stock))) < 2e-5

    def bidirectional(config, inputs_embeds, attention_mask, **others):
        return attention_mask.bool()[:, None, None]

    monkeypatch.setattr(modeling_llama, "create_causal_mask", bidirectional)
    assert error(result(model, given), result(stock, given)) < 2e-5 < error(result(model, given), before) / 100
    assert_fused(model)


def test_a_dequantized_model_has_no_hook():
    assert not dequantize(exact("llama")[0]).model._forward_pre_hooks


class OwnWindow(modeling_llama.LlamaDecoderLayer):
    """Calls its attention by another name, and limits it to a window when it is given no mask."""

    def forward(self, hidden_states, attention_mask=None, position_embeddings=None, cache=None, **kwargs):
        if attention_mask is None:
            tokens, past = hidden_states.shape[1], 0 if cache is None else cache.get_seq_length(self.attn.layer_idx)
            attention_mask = torch.ones(1, 1, tokens, past + tokens, dtype=torch.bool).tril(past).triu(past - 3)
        x = (
            hidden_states
            + self.attn(self.input_layernorm(hidden_states), position_embeddings, attention_mask, cache)[0]
        )
        return x + self.mlp(self.post_attention_layernorm(x))


@pytest.mark.parametrize("falls_back", [False, True])
def test_a_users_layer_inside_a_known_decoder(falls_back, monkeypatch):
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))

    @describes(OwnWindow)
    def own_window(layer):
        attention, mlp = self_attention(layer.attn, window=4), gated_mlp(layer.mlp)
        return Block(
            Branch(Norm.of(layer.input_layernorm), attention), Branch(Norm.of(layer.post_attention_layernorm), mlp)
        )

    model = tiny.build("llama")
    for layer in model.model.layers:
        layer.__class__, layer._modules["attn"] = OwnWindow, layer._modules.pop("self_attn")
        if falls_back:
            layer.mlp.register_forward_hook(lambda *args: None)
    stock = dequantize(optimize_model(model, None))
    with pytest.warns(FallbackWarning) if falls_back else torch.no_grad():
        for given in (tiny.text(), tiny.text(1)):
            assert error(result(model, given), result(stock, given)) < 2e-5
            assert torch.equal(tiny.greedy(model, given), tiny.greedy(stock, given))


@pytest.mark.parametrize(("family", "kinds"), [("llama", 1), ("gemma3", 2)])
def test_the_layers_of_a_forward_share_their_segments(family, kinds, monkeypatch):
    """They are made once for each kind of RoPE, or for each layer while a hook could change what they point into."""
    (model, stock), given, made = exact(family), tiny.text(), []
    make, real = call.LayerCall.make_segments, given["attention_mask"].bool()
    monkeypatch.setattr(call.LayerCall, "make_segments", lambda *args: made.append(make(*args)))
    assert error(model(**given).logits[real], stock(**given).logits[real]) < 2e-5 and len(made) == kinds
    model.model.layers[0].register_forward_hook(lambda *args: None)
    model(**given)
    assert len(made) == kinds + len(model.model.layers)
    assert_fused(model)
