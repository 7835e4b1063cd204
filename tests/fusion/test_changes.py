"""A change to the model, or to the code that it runs, takes effect as it would in stock."""

import contextlib
import copy
import functools
import gc
import threading
import weakref

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from tiny import assert_fused, error, exact, greedy, result
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama as llama

from ipex_lowbit import AutoModelForCausalLM, FallbackWarning, dequantize, explain, optimize_model
from ipex_lowbit.backends.cpu import library
from ipex_lowbit.engine import TokenHistory
from ipex_lowbit.fusion.layer import fused_forward
from ipex_lowbit.models import describes, registry
from ipex_lowbit.models.llama import llama as describe_llama


def doubled(function):
    """A wrapper that looks like the original in all but its result."""
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


PATCHES = {
    "the layer": (llama.LlamaDecoderLayer, "forward", doubled(llama.LlamaDecoderLayer.forward)),
    "the MLP": (llama.LlamaMLP, "forward", doubled(llama.LlamaMLP.forward)),
    "a call": (llama.LlamaMLP, "__call__", lambda self, x: x),
    "the norm": (llama.LlamaRMSNorm, "forward", doubled(llama.LlamaRMSNorm.forward)),
    "every linear": (nn.Linear, "forward", doubled(nn.Linear.forward)),
    "a helper of RoPE": (llama, "rotate_half", lambda x: x),
    "another model's RoPE": (llama, "apply_rotary_pos_emb", modeling_cohere.apply_rotary_pos_emb),
    "torch's attention": (F, "scaled_dot_product_attention", doubled(F.scaled_dot_product_attention)),
    "torch's activation": (F, "silu", lambda x, inplace=False: x.tanh()),
    "the cache": (transformers.DynamicLayer, "update", lambda self, keys, values, *args, **kwargs: (keys, -values)),
}


@pytest.mark.parametrize("used_before", [False, True])
@pytest.mark.parametrize("patch", PATCHES)
def test_patched_code_runs(patch, used_before, monkeypatch):
    given, stock = tiny.text(), dequantize(exact("llama")[0])
    unpatched = result(stock, given)
    with monkeypatch.context() as context:
        if used_before:
            result(model := exact("llama")[0], given)
        context.setattr(*PATCHES[patch])
        model = model if used_before else exact("llama")[0]
        with pytest.warns(FallbackWarning):
            got = result(model, given)
        assert error(got, result(stock, given)) < 2e-5 and error(got, unpatched) > 0.01
    calls = explain(model).fallback_calls
    assert error(result(model, given), unpatched) < 2e-5 and explain(model).fallback_calls == calls


def test_stock_code_is_followed_once_for_all_layers():
    model = exact("llama")[0]
    result(model, tiny.text())
    for each in (model, copy.deepcopy(model)):
        first, *others = (fused_forward(layer).plan(layer).guards.code for layer in each.model.layers)
        assert others and all(other is first for other in others)


def test_a_replaced_attention_function_runs(monkeypatch):
    model = exact("llama")[0]
    result(model, tiny.text())
    monkeypatch.setitem(
        ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", lambda m, q, *a, **k: (q.transpose(1, 2), None)
    )
    with pytest.warns(FallbackWarning, match='"sdpa" is patched'):
        assert error(result(model, tiny.text()), result(dequantize(model), tiny.text())) < 2e-5


def test_a_patch_that_computes_the_same_norm_stays_fused(monkeypatch):
    model, stock = exact("llama")
    expected = result(stock, tiny.text())
    monkeypatch.setattr(
        llama.LlamaRMSNorm, "forward", lambda self, x: F.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)
    )
    assert error(result(model, tiny.text()), expected) < 2e-5
    assert_fused(model)


def logits(model, **options):
    output = greedy(model, tiny.text(1, 3), 12, output_logits=True, return_dict_in_generate=True, **options)
    return torch.cat(output.logits)


@pytest.mark.parametrize("window", [3, 12, 99])
@pytest.mark.parametrize("family", ["mistral", "qwen2", "gemma3"])
def test_an_edited_window_applies(family, window):
    model, stock = exact(family)
    before = logits(model)
    for each in (model, stock):
        each.config.sliding_window = window
    assert error(logits(model), logits(stock)) < 2e-5 < error(logits(model), before) / 100
    assert error(*(result(each, tiny.text(1)) for each in (model, stock))) < 2e-5
    assert_fused(model)


@pytest.mark.parametrize("family", ["llama", "phi", "phi3", "siglip"])
def test_attention_that_is_made_causal_or_not(family):
    model, given = exact(family)[0], tiny.inputs(family)
    given |= tiny.text(padded=False) if "input_ids" in given else {}
    stock, before = dequantize(model), result(model, given)
    for part in (*model.modules(), *stock.modules()):
        if hasattr(part, "is_causal"):
            part.is_causal = not part.is_causal
    assert error(result(model, given), result(stock, given)) < 2e-5 < error(result(model, given), before) / 100
    assert_fused(model)


def test_attributes_that_the_stock_code_ignores_are_ignored():
    model, stock = exact("llama")
    attention = model.model.layers[0].self_attn
    attention.sliding_window, attention.q_norm = 2, nn.RMSNorm(32).requires_grad_(False)
    assert error(result(model, tiny.text(1)), result(stock, tiny.text(1))) < 2e-5
    assert_fused(model)


def test_dropout_in_one_part_alone():
    model = optimize_model(tiny.build("phi", resid_pdrop=0.5))
    result(model, tiny.text())
    model.model.layers[0].resid_dropout.train()
    with pytest.warns(FallbackWarning, match="dropout"):
        assert error(result(model, tiny.text()), result(model, tiny.text())) > 0.1


def test_an_argument_that_only_the_stock_code_reads():
    model, given, bias = exact("llama")[0], tiny.text(), tiny.pixels(3, 6, 21, 21)
    stock = dequantize(model)
    assert error(result(model, given, a_label_for_hooks=1, output_attentions=False), result(stock, given)) < 2e-5
    assert_fused(model)
    with pytest.warns(FallbackWarning, match="position_bias"):
        assert error(*(result(each, given, position_bias=bias) for each in (model, stock))) < 2e-5


def test_the_arguments_of_a_described_layer(monkeypatch):
    class Steered(llama.LlamaDecoderLayer):
        def forward(self, hidden_states, position_embeddings, strength=1.0):
            return strength * super().forward(hidden_states, position_embeddings=position_embeddings)

    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))
    describes(Steered)(describe_llama)
    config = tiny.DECODERS["llama"](attn_implementation="sdpa")
    stock, given = tiny.stir(Steered(config, 0)), (tiny.pixels(2, 5, 72), tuple(tiny.pixels(2, 1, 5, 32)))
    layer = optimize_model(copy.deepcopy(stock), None)
    assert error(layer(*given), stock(*given)) < 2e-5
    assert_fused(layer)
    with pytest.warns(FallbackWarning):
        assert error(layer(*given, 3.0), 3 * stock(*given)) < 2e-5
        with pytest.raises(TypeError, match="strenght"):
            layer(*given, strenght=3.0)


def other_weights(model):
    other = tiny.stir(tiny.build("llama"))
    other = (
        optimize_model(other, "fp16") if hasattr(model, "save_low_bit") else dequantize(optimize_model(other, "fp16"))
    )
    return lambda: model.load_state_dict(other.state_dict(), assign=True)


def moved_norms(model):
    def move():
        for parameter in model.parameters():
            parameter.share_memory_()
        model.model.layers[1].input_layernorm.weight.data.neg_()

    return move


def replaced_matrix(model):
    first, second = (layer.mlp.up_proj.weight for layer in model.model.layers)
    return lambda: setattr(first, "data", second.data)


IN_ANY_THREAD = {
    "a hook": lambda model: lambda: model.model.layers[0].mlp.register_forward_hook(lambda module, args, y: -y),
    "a state dict": other_weights,
    "a move": moved_norms,
    "a matrix": replaced_matrix,
}
BY_THE_CALLER = {
    "a setting": lambda model: lambda: setattr(model.model.layers[1].self_attn, "scaling", 2.0),
    "the last norm": lambda model: lambda: setattr(model.model.norm, "variance_epsilon", 0.5),
    "the angles": lambda model: lambda: model.model.rotary_emb.inv_freq.mul_(3),
}


class Streamer:
    def __init__(self, change):
        self.change, self.count = change, 0

    def put(self, tokens):
        self.count += 1
        if self.count == 6:
            self.change()

    def end(self):
        pass


@pytest.mark.filterwarnings("ignore::ipex_lowbit.FallbackWarning")
@pytest.mark.parametrize("change", IN_ANY_THREAD | BY_THE_CALLER)
def test_a_change_that_a_streamer_makes(change):
    (model, stock), make = exact("llama"), (IN_ANY_THREAD | BY_THE_CALLER)[change]
    before, expected = logits(stock), logits(stock, streamer=Streamer(make(stock)))
    assert error(logits(model, streamer=Streamer(make(model))), expected) < 2e-5 < error(before, expected) / 100
    assert explain(model).decode_loop == ("transformers" if change == "a hook" else "engine")


@pytest.mark.filterwarnings("ignore::ipex_lowbit.FallbackWarning")
@pytest.mark.parametrize("change", IN_ANY_THREAD)
def test_a_change_that_another_thread_makes(change, monkeypatch):
    """The call has no callback of its own: the thread gets its turn after the step for the fifth token."""
    (model, stock), make = exact("llama"), IN_ANY_THREAD[change]
    expected, thread = logits(stock, streamer=Streamer(make(stock))), threading.Thread(target=make(model))
    append = TokenHistory.append

    def append_and_wait(history, column):
        append(history, column)
        if history.length - history.prompt_length == 5:
            thread.start()
            thread.join()

    monkeypatch.setattr(TokenHistory, "append", append_and_wait)
    assert error(logits(model), expected) < 2e-5
    assert explain(model).decode_loop == ("transformers" if change == "a hook" else "engine")


@pytest.mark.parametrize("in_engine", [False, True])
@pytest.mark.parametrize("call", [1, 7])
def test_memory_that_moves_during_a_native_call(call, in_engine, monkeypatch):
    """What the call has read may have been freed, so its result must not be used."""
    (model, stock), native, calls = exact("llama"), library.core().step, []
    norm = model.model.layers[0].input_layernorm.weight

    def step(*arguments):
        calls.append(arguments)
        if len(calls) != call:
            return native(*arguments)
        values = norm.clone()
        norm.fill_(torch.nan)
        status = native(*arguments)
        norm.share_memory_().copy_(values)
        return status

    monkeypatch.setattr(library.core(), "step", step)
    with contextlib.nullcontext() if in_engine else pytest.warns(FallbackWarning, match="moved"):
        assert error(logits(model, output_hidden_states=not in_engine), logits(stock)) < 2e-5
    assert len(calls) > call and explain(model).decode_loop == ("engine" if in_engine else "transformers")


@pytest.mark.parametrize("way", ["optimized", "loaded", "reloaded", "copied", "on the host", "seeing"])
def test_deleting_a_model_frees_it_at_once(way, tmp_path):
    family = "internvl-chat" if way == "seeing" else "llama"
    model = tiny.build(family)
    if way == "loaded":
        model.save_pretrained(tmp_path)
    model = optimize_model(model, cpu_embedding=way == "on the host")
    if way == "reloaded":
        model.save_pretrained(tmp_path)
    if way.endswith("loaded"):
        model = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True)
    model = copy.deepcopy(model) if way == "copied" else model
    gc.collect()
    gc.disable()
    try:
        greedy(model, tiny.inputs(family), 3)
        packed = [each.matrix.data for each in model.parameters() if hasattr(each, "matrix")]
        references = list(map(weakref.ref, (*model.modules(), *model.parameters(), *packed)))
        del model, packed
        assert not [each() for each in references if each() is not None]
    finally:
        gc.enable()


def test_a_method_outlives_the_name_of_its_model():
    given, stock = tiny.text(), exact("llama")[1]
    generate = exact("llama")[0].generate
    assert torch.equal(generate(**given, max_new_tokens=8, min_new_tokens=8, lookahead=0), greedy(stock, given))
    model = exact("llama")[0].half().float()
    assert error(result(model, given), result(stock, given)) < 2e-3
    assert_fused(model)
