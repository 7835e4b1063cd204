"""rot4 and rot3, from the rounding of one matrix to whole models."""

import copy
import pickle
import threading
import weakref

import mixtures
import peft
import pytest
import tiny
import torch
import transformers
from scipy.linalg import block_diag, hadamard
from tiny import assert_fused, assert_same_state, error, greedy, norm_error, result, snapshot
from torch import nn

from ipex_lowbit import (
    AutoModel,
    AutoModelForCausalLM,
    FallbackWarning,
    LowBitConfig,
    backends,
    dequantize,
    explain,
    optimize_model,
)
from ipex_lowbit.formats import FORMATS
from ipex_lowbit.formats.rotated import feedback_table, rotate
from ipex_lowbit.hf import drafts
from ipex_lowbit.nn.slots import packed_weights
from ipex_lowbit.quantize.calibration.moments import Moments

DATA = [tiny.text(8, 40)]


def rotated(family="llama", name="rot4", **options):
    return optimize_model(tiny.build(family), name, **{"calibration": DATA, "kv_cache": "fp32"} | options)


def token_errors(model, given):
    expected = result(tiny.oracle(model), given)
    return (result(model, given) - expected).norm(dim=-1) / expected.norm(dim=-1)


def correlated_importance(cols):
    return torch.cat([torch.rand(1, cols) ** 3 + 0.01, torch.randn(4, cols)])


def as_matrix(importance):
    return importance[0].diag() + importance[1:].T @ importance[1:]


def test_the_rotation_is_hadamards():
    x = torch.randn(3, 70, dtype=torch.float64)
    turn = torch.tensor(block_diag(*[hadamard(32) / 32**0.5] * 3))
    torch.testing.assert_close(rotate(x), x @ turn[:70])


def test_the_feedback_is_that_of_gptq():
    """The table passes an error on to the later columns as the Cholesky factor of the whole inverse would."""
    importance = correlated_importance(96).double()
    damped = importance.clone()
    damped[0] += 0.01 * importance[0].view(3, 32).mean(1).repeat_interleave(32)
    lower = torch.linalg.cholesky(rotate(rotate(as_matrix(damped)).T).inverse())
    errors, table = torch.randn(96, dtype=torch.float64), feedback_table(importance, 96).double()
    expected, sums = (lower / lower.diagonal()) @ errors, torch.zeros(32, dtype=torch.float64)
    for block, own, total in zip(table, errors.split(32), expected.split(32), strict=True):
        _, passed_on, shift, directions = block.split([1, 32, 32, 32])
        torch.testing.assert_close(passed_on @ own - sums @ shift, total, rtol=1e-4, atol=1e-4)
        sums += directions @ total


@pytest.mark.parametrize(("name", "gaussian_error"), [("rot4", 0.0056), ("rot3", 0.024)])
def test_rounding(name, gaussian_error, level):
    format, weights, importance = FORMATS[name], torch.randn(100, 300), correlated_importance(300)
    weights[0] = 0
    packed = backends.quantize(format, weights), backends.quantize(format, weights, importance)
    plain, steered, reference = (
        format.dequantize(each, 300) - weights for each in (*packed, format.quantize(weights, importance))
    )
    costs = [float(((each @ as_matrix(importance)) * each).sum()) for each in (plain, steered, reference)]
    assert plain.square().mean() < gaussian_error and not steered[0].any()
    assert costs[1] < 0.05 * costs[0] and costs[1] == pytest.approx(costs[2], rel=0.02)
    assert ((steered - reference).abs().amax(1) < 1e-5).sum() > 90  # After a tie the rest of a row differs.


def test_moments_find_what_the_channels_share():
    shared, moments = torch.randn(3, 200), Moments()
    x = torch.randn(4000, 3) @ shared + 0.3 * torch.randn(4000, 200) + torch.randn(200)
    for part in x.split(500):
        moments.add(part)
    torch.testing.assert_close(moments.mean_square, x.square().mean(0))
    off_diagonal = [each.fill_diagonal_(0) for each in (moments.correlated.T @ moments.correlated, x.T @ x / 4000)]
    assert norm_error(off_diagonal[0], 0.75 * off_diagonal[1]) < 0.02


@pytest.mark.parametrize("name", ["rot4", "rot3"])
def test_inputs_with_outliers(name, backend):
    """Loud channels, and channels that the calibration data leaves dead."""
    sizes, stock = torch.ones(256).index_fill(0, torch.arange(5, 256, 40), 30), nn.Linear(256, 64).requires_grad_(False)
    stock.weight.normal_()
    stock.weight[:, 7] = 0
    data, x = torch.randn(300, 256) * sizes, torch.randn(50, 256) * sizes
    data[:, 100:104] = 0
    linear = optimize_model(copy.deepcopy(stock), name, calibration=[data])
    plain = norm_error(optimize_model(copy.deepcopy(stock))(x), stock(x))
    assert norm_error(linear(x), stock(x)) < plain * (0.45 if name == "rot4" else 0.9)
    assert error(linear(x), dequantize(linear)(x)) < 0.01


@pytest.mark.parametrize(
    "family", ["llama-biased", "phi", "phi3", "qwen3-next", "lfm2", "gemma4", "gpt-oss", "mixtral"]
)
def test_models_run_fused(family, backend):
    model = rotated(family)
    assert {"rot4"} <= set(explain(model).formats.values()) <= {"rot4", "sym_int8", "iq4_nl"}
    plain = optimize_model(tiny.build(family), kv_cache="fp32")
    for given in (tiny.text(), tiny.text(40, 1)):
        ours, usual = (token_errors(each, given) for each in (model, plain))
        # Only the rounding of activations parts a model from its oracle. In a mixture it also tips some choices.
        share = 0.7 if family in ("qwen3-next", "gpt-oss", "mixtral") and backend != "torch" else 1
        assert ours.quantile(share) < (1e-4 if backend == "torch" else 2 * usual.quantile(share))
    greedy(model, tiny.text(1), 3)
    assert explain(model).decode_loop == "engine"
    assert_fused(model, backend)


@pytest.mark.parametrize("family", ["gpt_oss", "mixtral"])
def test_each_expert_has_its_own_scale(family, backend):
    """With every expert chosen, no rounding can tip a choice."""
    model = optimize_model(mixtures.build(family, num_experts_per_tok=5), "rot4", calibration=[mixtures.IDS])
    experts, stock = model.model.layers[0].mlp.experts, tiny.oracle(model)
    up, down = (each.matrix.scales["input_scale"] for each in (experts.gate_up_proj, experts.down_proj))
    assert up.shape == (40,) and down.shape == (5, 20) and len(down.unique(dim=0)) == 5
    original = mixtures.build(family).model.layers[0].mlp.experts
    assert norm_error(stock.model.layers[0].mlp.experts.down_proj, original.down_proj) < 0.1
    for ids in (mixtures.IDS, mixtures.IDS[:1, :1]):
        assert error(model(ids).logits, stock(ids).logits) < 0.04
    assert_fused(model, backend)


def test_linears_that_share_an_input_share_its_scale():
    layer = rotated().model.layers[1]
    attention, mlp = layer.self_attn, layer.mlp
    assert torch.equal(attention.q_proj.input_scale, attention.v_proj.input_scale)
    assert torch.equal(mlp.gate_proj.input_scale, mlp.up_proj.input_scale)
    assert not torch.equal(attention.q_proj.input_scale, mlp.up_proj.input_scale)
    assert torch.equal(layer.input_layernorm.weight, tiny.build("llama").model.layers[1].input_layernorm.weight)


def test_padding_is_left_out():
    given, noisy = tiny.text(), tiny.text()
    noisy["input_ids"] += 7 * (1 - noisy["attention_mask"])
    assert_same_state(rotated("mixtral", calibration=[given]), snapshot(rotated("mixtral", calibration=[noisy])))


@pytest.mark.parametrize("family", ["llama-biased", "mixtral"])
def test_own_text_is_seeded_and_the_same_by_either_route(family, tmp_path, capfd, monkeypatch):
    stock = tiny.build(family)
    stock.generation_config.update(num_beams=3, do_sample=True, top_k=1)
    stock.save_pretrained(tmp_path)
    monkeypatch.setattr(transformers.utils.logging, "_tqdm_active", True)
    state = torch.get_rng_state()
    model = optimize_model(stock, "rot4")
    assert torch.equal(torch.get_rng_state(), state) and model.generation_config.num_beams == 3
    assert "Sampling calibration text" in capfd.readouterr().err
    torch.manual_seed(5)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_low_bit="rot4")
    assert_same_state(loaded, snapshot(model))
    assert type(loaded.config.quantization_config) is LowBitConfig and not explain(loaded).fallback_calls


@pytest.mark.parametrize("calibration", [None, DATA])
def test_loading_holds_neither_floats_nor_two_models(calibration, tmp_path, monkeypatch):
    tiny.build("llama").save_pretrained(tmp_path)
    held, plan, quantize = [], drafts.plan_rotations, backends.quantize

    def watched(draft, *arguments):
        assert not explain(draft).left_float
        held.extend(weakref.ref(weight.matrix) for _, weight in packed_weights(draft))
        return plan(draft, *arguments)

    def after_the_draft(*arguments):
        assert not any(each() for each in held)
        return quantize(*arguments)

    monkeypatch.setattr(drafts, "plan_rotations", watched)
    monkeypatch.setattr(backends, "quantize", after_the_draft)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_low_bit="rot3", calibration=calibration)
    assert held and explain(model).formats["model.layers.0.mlp.up_proj"] == "rot3"


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("gpt2", {"n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 40}),
        ("mpt", {"d_model": 64, "n_layers": 1, "n_heads": 2, "max_seq_len": 24}),
    ],
)
def test_own_text_fits_a_short_context(kind, sizes):
    config = transformers.AutoConfig.for_model(kind, vocab_size=101, **sizes)
    stock, given = transformers.AutoModelForCausalLM.from_config(config).eval(), tiny.text(1, 9)
    model = optimize_model(copy.deepcopy(stock), "rot4")
    assert "rot4" in explain(model).formats.values() and error(result(model, given), result(stock, given)) < 0.12


def test_other_models_need_data(tmp_path):
    model = tiny.build("bert")
    model.save_pretrained(tmp_path)
    before = snapshot(model)
    for convert in (
        lambda: optimize_model(model, "rot4"),
        lambda: optimize_model(tiny.build("whisper"), "rot3"),
        lambda: optimize_model(nn.Linear(4, 4), "rot4"),
        lambda: AutoModel.from_pretrained(tmp_path, load_in_low_bit="rot4"),
    ):
        with pytest.raises(ValueError, match=r"no causal language model .* Pass calibration="):
            convert()
    for data, cause in (([], "empty"), ("text", "not str"), ([torch.tensor([10**6])], "item 0")):
        with pytest.raises(ValueError, match=cause):
            optimize_model(model, "rot4", calibration=data)
    model.lock = threading.Lock()
    with pytest.raises(ValueError, match=r"deepcopy fails on it: .*lock"):
        optimize_model(model, "rot4", calibration=DATA)
    assert_same_state(model, before)
    given = tiny.inputs("bert")
    model = AutoModel.from_pretrained(tmp_path, load_in_low_bit="rot4", calibration=iter([given]))
    assert error(result(model, given), result(tiny.oracle(model), given)) < 0.03
    assert explain(model).format_reasons == {"embeddings.word_embeddings": "an embedding has no inputs to rotate"}
    assert_fused(model)
    with pytest.raises(ValueError, match="ipex_lowbit's Auto classes"):
        transformers.AutoModel.from_pretrained(tmp_path, quantization_config=LowBitConfig("rot4"))


def test_matrices_that_the_data_misses_are_named():
    with pytest.warns(UserWarning, match="never reached 7 of the matrices, such as model.language_model.layers.1"):
        model = rotated("mllama")
    given = tiny.inputs("mllama")
    assert error(result(model, given), result(tiny.oracle(model), given)) < 0.05


def test_data_that_reaches_no_matrix_is_refused():
    with pytest.raises(ValueError, match=r"reached none of the matrices .* such as .*cross_attn"):
        rotated("mllama", "sym_int4", overrides={"cross_attn": "rot4"})


@pytest.mark.parametrize("path", ["", "model", "model.layers.0.mlp"])
def test_a_wrapped_forward_does_not_lead_to_the_original(path):
    model = tiny.build("llama")
    module = model.get_submodule(path)
    forward = module.forward
    wrapper = module.forward = lambda *args, **kwargs: forward(*args, **kwargs)
    assert_same_state(optimize_model(model, "rot4", calibration=DATA), snapshot(rotated()))
    assert module.forward is wrapper


def test_an_adapters_folder(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), lora).eval()
    stock.save_pretrained(tmp_path / "adapter")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", load_in_low_bit="rot4", calibration=DATA)
    assert model.model.layers[0].mlp.down_proj.base_layer.format_name == "rot4"
    for name, parameter in stock.base_model.model.named_parameters():
        if "lora_" not in name:
            rounded = model.get_parameter(name).float() + 0
            assert norm_error(rounded, parameter) < 0.15
            parameter.data = rounded
    with torch.no_grad():
        assert error(result(model, tiny.text()), result(stock, tiny.text())) < 0.04
    assert_fused(model)


def test_beside_other_calibrated_formats(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path)
    options = {"overrides": {"down_proj": "w8a8", "k_proj": "rot3", "v_proj": "nf4"}, "calibration": iter(DATA)}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_low_bit="rot4", **options)
    assert set(explain(model).formats.values()) == {"rot4", "rot3", "nf4", "w8a8", "sym_int8"}
    assert error(result(model, tiny.text()), result(tiny.oracle(model), tiny.text())) < 0.05
    assert_fused(model)


def test_lora(backend):
    model, options = rotated(), {"target_modules": "all-linear", "r": 4, "lora_alpha": 4, "init_lora_weights": False}
    plain, pair = result(model, tiny.text()), []
    for each in (tiny.oracle(model), model):
        torch.manual_seed(0)
        pair.append(peft.get_peft_model(each, peft.LoraConfig(**options)).eval())
    with torch.no_grad():
        expected, got = (result(each, tiny.text()) for each in pair)
    assert error(got, expected) < 0.04 and error(plain, expected) > 0.2
    assert_fused(pair[1], backend)
    with pytest.warns(FallbackWarning, match="gradients are required"):
        for each in pair:
            result(each, tiny.text()).square().mean().backward()
    expected, got = (torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]) for each in pair)
    assert error(got, expected) < 0.08


@pytest.mark.parametrize("family", ["llama-biased", "gpt-oss"])
def test_saving_and_copying_keep_the_logits(family, tmp_path):
    model = rotated(family, "rot3", overrides={"o_proj": "rot4"})
    model.save_low_bit(tmp_path)
    other = rotated(family, "rot3", overrides={"o_proj": "rot4"}, calibration=[tiny.text(1, 5)])
    other.load_state_dict({key: value.clone() for key, value in model.state_dict().items()})
    reloaded = AutoModelForCausalLM.from_pretrained(
        tmp_path, load_in_low_bit="rot3", attn_implementation=model.config._attn_implementation
    )
    for twin in (reloaded, other, pickle.loads(pickle.dumps(model))):
        assert torch.equal(result(twin, tiny.text()), result(model, tiny.text()))
