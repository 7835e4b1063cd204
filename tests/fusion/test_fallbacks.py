"""What the fused block cannot serve takes the stock forward: slower, never wrong, and reported."""

import contextlib
import warnings

import pytest
import tiny
import torch
import transformers
from tiny import assert_fused, error, exact, greedy, result
from torch import nn

from ipex_lowbit import FallbackWarning, dequantize, explain, optimize_model


def test_a_hook_inside_a_layer_runs_and_warns_once():
    (model, stock), given = exact("llama"), tiny.text()
    result(model, given)
    hooks = [
        each.model.layers[1].mlp.up_proj.register_forward_hook(lambda module, args, y: 2 * y) for each in (model, stock)
    ]
    with pytest.warns(FallbackWarning, match="mlp.up_proj has a hook") as caught:
        assert torch.equal(greedy(model, given), greedy(stock, given))
    assert len(caught) == 1 and explain(model).fallback_calls == 8
    hooks[0].remove()
    result(model, given)
    assert explain(model).fallback_calls == 8


def test_a_hook_on_a_layer_stays_fused():
    model, stock = exact("llama")
    for each in (model, stock):
        each.model.layers[0].register_forward_hook(lambda module, args, y: y + 1)
    assert error(result(model, tiny.text()), result(stock, tiny.text())) < 2e-5
    assert_fused(model)


def test_a_change_in_the_middle_of_generate_shows():
    def edit_after_three(model):
        def edit(ids, scores):
            if ids.shape[1] == 24:
                model.model.layers[0].input_layernorm.weight = nn.Parameter(torch.linspace(-1, 1, 72), False)
            return scores

        return greedy(model, tiny.text(), logits_processor=[edit])

    assert torch.equal(*map(edit_after_three, exact("llama-biased")))


def test_gradients():
    gradients = []
    with pytest.warns(FallbackWarning, match="gradients"):
        for model in exact("llama-biased"):
            x = tiny.pixels(2, 5, 72).requires_grad_()
            model(inputs_embeds=x).logits.square().sum().backward()
            gradients.append(x.grad)
    assert error(*gradients) < 1e-4


def test_dropout_in_training_mode():
    model = optimize_model(tiny.build("llama", attention_dropout=0.5)).train()
    with pytest.warns(FallbackWarning, match="dropout"):
        assert not torch.equal(result(model, tiny.text()), result(model, tiny.text()))


def test_a_registered_attention_function_is_honoured():
    model = exact("llama")[0]
    expected = result(model, tiny.text(1))
    transformers.AttentionInterface.register(
        "values_only", lambda module, q, k, v, *args, **kwargs: (v.repeat(1, 3, 1, 1).transpose(1, 2), None)
    )
    model.set_attn_implementation("values_only")
    with pytest.warns(FallbackWarning, match="values_only"):
        assert error(result(model, tiny.text(1)), expected) > 0.1


def test_a_changed_setting_shows():
    pair = exact("llama")
    for model in pair:
        result(model, tiny.text())
        model.model.layers[1].self_attn.scaling *= 3
    assert error(*(result(model, tiny.text()) for model in pair)) < 2e-5
    assert_fused(pair[0])


def test_odd_arguments_never_reach_native_code():
    model, stock = exact("llama")
    x, (cos, sin) = tiny.pixels(2, 5, 72), tiny.pixels(2, 1, 5, 32)
    calls = [
        {"hidden_states": x[..., :70]},
        {"hidden_states": x[0]},
        {"hidden_states": x[:, :0]},
        {"hidden_states": x.to("meta")},
        {"position_embeddings": (cos[:, :3], sin[:, :3])},
        {"position_embeddings": (cos, sin[..., :8])},
        {"position_embeddings": (cos.to("meta"), sin)},
        {"position_embeddings": None},
        {"attention_mask": torch.zeros(2, 1, 5, 4)},
        {"attention_mask": torch.zeros(3, 1, 5, 5)},
        {"attention_mask": torch.zeros(2, 1, 5, 5, device="meta")},
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        for call in calls:
            before = explain(model).fallback_calls
            with contextlib.suppress(RuntimeError, ValueError, TypeError, IndexError):  # Stock code decides.
                model.model.layers[0](**{"hidden_states": x, "position_embeddings": (cos, sin)} | call)
            assert explain(model).fallback_calls == before + 1, call
    strided = {
        "position_embeddings": (cos.mT.contiguous().mT, sin),
        "attention_mask": tiny.pixels(5, 5).T.expand(2, 1, 5, 5),
    }
    before = explain(model).fallback_calls
    assert error(*(each.model.layers[0](x.mT.contiguous().mT, **strided) for each in (model, stock))) < 2e-5
    assert explain(model).fallback_calls == before


def test_compiling_and_tracing_give_right_results():
    (model, stock), given = exact("llama"), tiny.text()
    assert error(result(torch.compile(model, backend="eager"), given), result(stock, given)) < 2e-5
    linear, x = optimize_model(nn.Linear(40, 8), "fp16"), torch.randn(3, 40)
    assert error(torch.func.vmap(linear)(x), linear(x)) < 1e-5


def test_parents_that_read_a_weight_keep_it_float(backend):
    model, x = optimize_model(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()), torch.randn(2, 5, 32)
    assert error(model(x), dequantize(model)(x)) < 1e-5
    assert explain(model).left_float["linear1"] == "TransformerEncoderLayer reads its weight"
