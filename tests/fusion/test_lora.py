"""Unmerged LoRA adapters run fused, against PEFT on the stock model that holds the same values."""

import peft
import pytest
import tiny
import torch
from tiny import assert_fused, error, exact, greedy, result

from ipex_lowbit import FallbackWarning, explain, optimize_model


def config(**options):
    defaults = {"target_modules": "all-linear", "r": 5, "lora_alpha": 3, "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**defaults | options, init_lora_weights=False)


def adapted(models, **options):
    made = []
    for model in models:
        torch.manual_seed(0)
        made.append(peft.get_peft_model(model, config(**options)).eval())
    return made


def assert_agree(model, stock, backend=None):
    """Returns the logits."""
    with torch.no_grad():
        got = result(model, tiny.text())
        assert error(got, result(stock, tiny.text())) < 2e-5
    assert torch.equal(greedy(model, tiny.text(1), 4), greedy(stock, tiny.text(1), 4))
    assert explain(model).decode_loop == "engine"
    assert_fused(model, backend)
    return got


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama-biased", {"r": 19, "lora_bias": True}),
        ("phi3", {"use_rslora": True, "rank_pattern": {"o_proj": 33}, "lora_dropout": 0.5}),
        ("phi", {"target_modules": ["k_proj", "fc1", "lm_head"]}),
        ("qwen3.5", {}),
        ("lfm2", {}),
        ("gemma4", {}),
        ("qwen3-next", {"target_modules": ["q_proj", "in_proj_ba", "shared_expert_gate"]}),
    ],
)
def test_an_adapter_takes_effect(family, options, backend):
    plain = result(exact(family)[0], tiny.text())
    assert error(assert_agree(*adapted(exact(family), **options), backend), plain) > 0.02


def test_it_follows_what_the_user_switches_and_edits():
    def add_second(model):
        torch.manual_seed(1)
        model.add_adapter("second", config(target_modules=["v_proj", "up_proj"], r=2))
        model.eval().set_adapter("second")

    def first_linear(model):
        return model.get_decoder().layers[0].self_attn.q_proj

    changes = [
        add_second,
        lambda model: model.base_model.set_adapter(["default", "second"]),
        lambda model: first_linear(model).set_scale("default", 4),
        lambda model: first_linear(model).lora_B["default"].weight.data.neg_(),
        lambda model: model.delete_adapter("second"),
    ]
    plain, models = result(exact("llama")[0], tiny.text()), adapted(exact("llama"))
    last = assert_agree(*models)
    for change in changes:
        for model in models:
            change(model)
        before, last = last, assert_agree(*models)
        assert error(last, before) > 1e-3
    with models[0].disable_adapter(), models[1].disable_adapter():
        assert torch.equal(assert_agree(*models), plain)
    assert torch.equal(assert_agree(*models), last)


def test_a_switch_in_the_middle_of_generate_shows():
    def switch_after_three(model):
        def switch(ids, scores):
            if ids.shape[1] == 24:
                model.base_model.disable_adapter_layers()
            return scores

        return greedy(model, tiny.text(), logits_processor=[switch])

    assert torch.equal(*map(switch_after_three, adapted(exact("llama"))))


@pytest.mark.parametrize("low_bit", ["sym_int4", "w8a8"])
def test_one_token_gives_the_bits_of_several(level, low_bit):
    (model,) = adapted([optimize_model(tiny.build("llama-biased", num_hidden_layers=1), low_bit)], r=19)
    ids, decoder = tiny.text(1, 7)["input_ids"], model.requires_grad_(False).get_decoder()
    first = decoder(ids[:, :1])
    alone = [first, *(decoder(token, cache=first.cache) for token in ids[:, 1:].split(1, 1))]
    assert torch.equal(torch.cat([each.last_hidden_state for each in alone], 1), decoder(ids).last_hidden_state)
    assert error(result(model, tiny.text()), result(tiny.oracle(model), tiny.text())) < 0.04
    assert_fused(model, level)


def test_optimizing_a_model_that_has_an_adapter():
    model = adapted([tiny.build("llama")])[0].requires_grad_(False)
    expected = result(model, tiny.text())
    assert error(result(optimize_model(model, "fp16"), tiny.text()), expected) < 5e-3
    assert set(explain(model).left_float.values()) == {"it is an adapter"}
    assert_fused(model)


def test_dora_falls_back_and_keeps_the_cache_format():
    model, stock = adapted(exact("llama", kv_cache="sym_int8"), use_dora=True)
    with pytest.warns(FallbackWarning, match="not plain LoRA"), torch.no_grad():
        assert error(result(model, tiny.text()), result(stock, tiny.text())) < 0.02
        assert greedy(model, tiny.text(), 2, return_dict_in_generate=True).cache.layers[1].codec.name == "sym_int8"


def test_an_adapter_for_each_row_falls_back():
    given, models = tiny.text() | {"adapter_names": ["default", "__base__", "default"]}, adapted(exact("llama"))
    with pytest.warns(FallbackWarning), torch.no_grad():
        assert error(*(result(each, given) for each in models)) < 2e-5
        assert torch.equal(*(greedy(each, given, 3) for each in models))
