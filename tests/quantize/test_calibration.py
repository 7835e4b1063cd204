"""Importance weighting and SmoothQuant."""

import peft
import pytest
import tiny
import torch
from tiny import assert_fused, assert_same_state, error, result, snapshot
from torch import nn

from ipex_lowbit import AutoModelForCausalLM, LowBitConfig, optimize_model
from ipex_lowbit.quantize.calibration import plan_smoothing
from ipex_lowbit.quantize.calibration.statistics import gather


def with_outliers(family):
    """A few channels of every norm's output are 30 times the others, as in trained models, and count no more for it."""
    model = tiny.build(family)
    for name, module in model.named_modules():
        if (
            "layers." in name
            and name.endswith(("input_layernorm", "layer_norm1", "layer_norm2", "post_attention_layernorm"))
            and "gemma" not in family
        ):
            module.weight[::17] *= 30
        if "layers." in name and name.endswith(("q_proj", "k_proj", "v_proj", "fc1", "up_proj", "gate_proj")):
            module.weight[:, ::17] /= 30
    return model


def data(family):
    return (
        [tiny.inputs(family), tiny.inputs(family) | tiny.text(3, 21, padded=False)]
        if family == "siglip"
        else [tiny.text(4, 60), tiny.text(1, 50)["input_ids"][0]]
    )


@pytest.mark.parametrize("family", ["phi", "llama", "siglip", "gemma3"])
def test_smoothing_alone_changes_no_output(family):
    model, given = with_outliers(family), tiny.inputs(family)
    expected = result(model, given)
    linears = [each for name, each in model.named_modules() if "layers." in name and type(each) is nn.Linear]
    plan = plan_smoothing(model, gather(model, dict.fromkeys(linears, True), data(family)), LowBitConfig("w8a8"))
    assert any(factors.max() > 1.2 for factors in plan.column_factors.values())
    for linear in linears:
        linear.weight.copy_(plan.prepare(linear, linear.weight)[0])
    for linear, _, scale in plan.buffers:
        linear.register_forward_pre_hook(lambda module, args, scale=scale: args[0] * scale)
    assert error(result(model, given), expected) < 1e-5


@pytest.mark.parametrize("family", ["phi", "llama", "siglip"])
@pytest.mark.parametrize("static", [(), ("qkv", "out", "up", "down"), ("up",)])
def test_smoothing_tames_outliers(family, static, backend):
    given = tiny.inputs(family)
    expected, plain = result(with_outliers(family), given), optimize_model(with_outliers(family), "w8a8")
    smooth = optimize_model(with_outliers(family), "w8a8", calibration=iter(data(family)), static_activations=static)
    assert error(result(smooth, given), expected) < 0.6 * error(result(plain, given), expected)
    assert error(result(tiny.oracle(smooth), given), expected) < error(result(smooth, given), expected)
    fixed = {
        name.rpartition(".")[2]
        for name, each in smooth.named_modules()
        if "layers." in name and getattr(each, "static_scale", 0)
    }
    assert (
        fixed <= {"fc1", "gate_proj", "up_proj"} and fixed
        if static == ("up",)
        else len(fixed) >= 6
        if static
        else not fixed
    )
    assert_fused(smooth, backend)


def test_phi_smooths_both_branches_alike():
    layer = optimize_model(with_outliers("phi"), "w8a8", calibration=data("phi")).model.layers[0]
    assert layer.mlp.fc1.input_scale.min() < 0.2 and torch.equal(
        layer.mlp.fc1.input_scale, layer.self_attn.k_proj.input_scale
    )


def test_an_adapter_sees_unsmoothed_inputs():
    outputs = []
    for model in (with_outliers("llama"), optimize_model(with_outliers("llama"), "w8a8", calibration=data("llama"))):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)).eval()
        with torch.no_grad():
            outputs.append(result(adapted, tiny.text()))
    assert error(*outputs) < 0.1 * error(outputs[0], result(with_outliers("llama"), tiny.text()))


@pytest.mark.parametrize("name", ["sym_int4", "asym_int4", "nf4", "sym_int5"])
def test_importance_lowers_the_error_on_the_inputs_seen(name):
    x, errors = torch.randn(200, 128) * (1 + 20 * (torch.arange(128) % 16 == 0)), []
    for calibration in (None, [x]):
        torch.manual_seed(0)
        linear = nn.Linear(128, 128).requires_grad_(False)
        expected = linear(x)
        errors.append(error(optimize_model(linear, name, calibration=calibration)(x), expected))
    assert errors[1] < 0.8 * errors[0]


def test_calibrating_while_loading(tmp_path):
    with_outliers("llama").save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path, load_in_low_bit="w8a8", calibration=data("llama"), smooth_alpha=0.7
    )
    assert_same_state(
        loaded, snapshot(optimize_model(with_outliers("llama"), "w8a8", calibration=data("llama"), smooth_alpha=0.7))
    )
    with pytest.raises(ValueError, match="needs calibration"):
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_low_bit="w8a8", static_activations=["qkv"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "empty"),
        ({"calibration": "some text"}, "not str"),
        ({"calibration": tiny.text()}, "in a list"),
        ({"calibration": ["some text"]}, "item 0"),
        ({"calibration": [tiny.text(), torch.empty(1, 0, dtype=torch.long)]}, "item 1"),
        ({"calibration": [tiny.text(), torch.tensor([[999]])]}, "cannot run calibration item 1"),
        ({"calibration": [{"inputs_embeds": torch.full((1, 3, 72), torch.nan)}]}, "NaN"),
        ({"static_activations": ["qkv"]}, "needs calibration"),
        ({"low_bit": "sym_int8", "calibration": [tiny.text()]}, "calibration applies"),
    ],
)
def test_bad_calibration_changes_nothing(options, message):
    model = tiny.build("llama").train()
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        optimize_model(model, **{"low_bit": "w8a8"} | options)
    assert_same_state(model, before)
    assert all(each.training and not each._forward_pre_hooks for each in model.modules())
