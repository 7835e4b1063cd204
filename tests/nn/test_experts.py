"""Packed experts: their layout, their forward, and which weights of a mixture are packed."""

import copy
import io
import pickle
import types

import mixtures
import peft
import pytest
import torch
import transformers as tf
from mixtures import IDS, logits, worst
from torch import nn
from transformers.integrations.moe import use_experts_implementation

from ipex_lowbit import FallbackWarning, backends, dequantize, explain, optimize_model
from ipex_lowbit.formats import FORMATS
from ipex_lowbit.formats.matrix import PackedMatrix
from ipex_lowbit.introspection import stock_class
from ipex_lowbit.nn.experts import PackedExperts
from ipex_lowbit.nn.weight import PackedWeight

EXPERTS = "model.layers.0.mlp.experts"
VARIANTS = {
    "gated": {},
    "transposed with biases": {"is_transposed": True, "has_bias": True},
    "ungated and normed": {"has_gate": False, "has_post_expert_norm": True},
}


def experts(**variant):
    """Five experts of width 40. transformers' own batched forward is their oracle."""

    @use_experts_implementation(**variant)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn, self.gains = 5, nn.SiLU(), nn.Parameter(torch.empty(5))
            up = ("gate_up_proj", 36, 40) if variant.get("has_gate", True) else ("up_proj", 18, 40)
            for name, *shape in (up, ("down_proj", 40, 18)):
                setattr(self, f"{name}_bias", nn.Parameter(torch.empty(5, shape[0])))
                setattr(self, name, nn.Parameter(torch.empty(5, *shape[:: -1 if variant.get("is_transposed") else 1])))

        def _apply_post_expert_norm(self, rows, ids):
            return nn.functional.rms_norm(rows, (40,)) * self.gains[ids, None]

    return mixtures.stir(Experts(types.SimpleNamespace(_experts_implementation="batched_mm")))


def routed(tokens=7):
    """Inputs that choose two of the first four experts for each token."""
    return torch.randn(tokens, 40), torch.rand(tokens, 4).argsort()[:, :2], torch.rand(tokens, 2)


@pytest.fixture
def matmuls(monkeypatch):
    """Lists the address of the bytes and the number of tokens of each call to `backends.linear`."""
    calls, linear = [], backends.linear

    def counted(operand, x):
        calls.append((operand.matrix.data.data_ptr(), len(x)))
        return linear(operand, x)

    monkeypatch.setattr(backends, "linear", counted)
    return calls


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize(("low_bit", "bound"), [("fp16", 1e-5), ("sym_int4", 0.03)])
def test_a_step_reads_each_chosen_expert_once(variant, low_bit, bound, backend, matmuls, monkeypatch):
    module, inputs = optimize_model(experts(**variant), low_bit), routed()
    expected = dequantize(module)(*inputs)
    monkeypatch.delattr(PackedMatrix, "dequantized")
    assert worst(module(*inputs), expected) < bound
    assert len(matmuls) == len({address for address, _ in matmuls}) == 2 * len(inputs[1].unique())
    assert sum(tokens for _, tokens in matmuls) == 2 * inputs[1].numel()


@pytest.mark.parametrize("format", [name for name, format in FORMATS.items() if not format.scales_inputs])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_matrix_holds_each_expert_in_whole_panels(format, transposed):
    module = experts(is_transposed=transposed)
    stock = module.gate_up_proj.clone()
    weight = optimize_model(module, format).gate_up_proj
    assert type(weight) is PackedWeight and weight.shape == stock.shape and weight.dtype == stock.dtype
    assert (weight.matrix.rows, weight.matrix.cols) == (5 * 48, 40) and type(module.down_proj_bias) is nn.Parameter
    for number, matrix in enumerate(stock.mT if transposed else stock):
        alone = FORMATS[format].dequantize(backends.quantize(FORMATS[format], matrix), 40)
        part = weight.matrix.expert(number, 36).dequantized()
        assert torch.equal(part[:36], alone) and not part[36:].any()
        assert torch.equal(weight[number], alone.T if transposed else alone)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_stack_reads_as_its_values(transposed):
    weight = optimize_model(experts(is_transposed=transposed)).gate_up_proj
    values = weight.clone()
    reads = [lambda w: w.mT, lambda w: w.transpose(0, 1), lambda w: w.permute(2, 0, 1), lambda w: w.permute(0, 2, 1)]
    reads += [lambda w: w[-1], lambda w: w[:, 2], lambda w: w[torch.tensor([3, 1])], lambda w: w.mT[1], torch.sum]
    for read in reads:
        assert torch.equal(read(weight), read(values))
    assert type(weight.mT) is PackedWeight and weight.nbytes == 5 * 48 * 64 * 4.5 / 8
    with pytest.raises(ValueError, match="cannot be edited in place"):
        weight[0].zero_()


def test_sentinels_and_empty_steps(matmuls):
    module, (x, ids, weights) = optimize_model(experts(has_bias=True), "fp16"), routed()
    ids[0], ids[3, 1] = 5, 5
    expected = dequantize(module)(x, ids.clamp(max=4), weights * (ids < 5))
    assert worst(module(x, ids, weights), expected) < 1e-5 and sum(tokens for _, tokens in matmuls) == 2 * 11
    assert not module(x, torch.full_like(ids, 5), weights).any()
    assert module(x[:0], ids[:0], weights[:0]).shape == (0, 40)
    with pytest.raises(ValueError, match=r"takes floats of shape \(\.\.\., 40\)"):
        module(x[:, :8], ids, weights)


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_gradients_reach_the_input_and_the_router(variant, matmuls):
    module, (x, ids, weights) = optimize_model(experts(**variant), "fp16"), routed()
    inputs = x.requires_grad_(), weights.requires_grad_()
    actual, expected = (
        torch.autograd.grad(each(x, ids, weights).square().sum(), inputs) for each in (module, dequantize(module))
    )
    assert matmuls and max(map(worst, actual, expected)) < 1e-5


def test_lora_trains_through_experts():
    model = mixtures.packed("mixtral", "fp16")
    config, gradients = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False), []
    for base in (dequantize(model), model):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(base, copy.deepcopy(config))
        adapted(IDS, labels=IDS).loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in adapted.parameters() if each.requires_grad]))
    assert worst(*gradients) < 1e-4 and type(model.get_submodule(EXPERTS).down_proj) is PackedWeight


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_compile_and_export(family):
    module, inputs = mixtures.packed(family, "fp16").get_submodule(EXPERTS), routed()
    expected = module(*inputs)
    assert worst(torch.compile(module, backend="aot_eager", fullgraph=True)(*inputs), expected) < 1e-5
    assert worst(torch.export.export(module, inputs).module()(*inputs), expected) < 1e-5


def test_a_device_decodes_parts_and_repacks_nothing(device, matmuls):
    module, inputs = optimize_model(experts(is_transposed=True, has_bias=True)), routed()
    expected = dequantize(module)(*inputs)
    actual = module.to(device)(*(each.to(device) for each in inputs))
    assert worst(actual.cpu(), expected) < 1e-4 and not matmuls and module.down_proj.matrix.merged is None


@pytest.mark.parametrize("family", mixtures.FAMILIES)
def test_models_match_their_stock_eager_forward(family):
    model = mixtures.build(family)
    setting = model.config._experts_implementation
    oracle = dequantize(optimize_model(model, "fp16", optimize_llm=False))
    oracle.set_experts_implementation("eager")
    assert worst(logits(model), logits(oracle)) < 2e-5 and model.config._experts_implementation == setting
    found = {name: each for name, each in model.named_modules() if name.endswith(".experts")}
    for name, module in found.items():
        assert type(module).forward is PackedExperts.forward and stock_class(module) is type(oracle.get_submodule(name))
        assert explain(model).formats[f"{name}.down_proj"] == "fp16"
    assert found and not any(type(each) is PackedWeight for each in oracle.parameters())


def test_copies_and_casts_stay_packed():
    model = mixtures.packed("gpt_oss")
    expected, file = logits(model), io.BytesIO()
    torch.save(model.get_submodule(EXPERTS).down_proj, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), model.get_submodule(EXPERTS).down_proj)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).share_memory()):
        assert torch.equal(logits(twin), expected) and explain(twin).formats == explain(model).formats
    module, (x, ids, weights), before = model.get_submodule(EXPERTS), routed(), PackedWeight.replacements[0]
    expected, matrix = module(x, ids, weights), module.down_proj.matrix
    actual = model.half().get_submodule(EXPERTS)(x.half(), ids, weights)
    assert actual.dtype == module.down_proj.dtype == module.down_proj_bias.dtype == torch.float16
    assert worst(actual, expected) < 0.02 and module.down_proj.matrix is matrix
    assert PackedWeight.replacements[0] > before and "format=sym_int4" in repr(module)


def test_stacks_that_get_floats_run_as_floats(matmuls):
    module, inputs = optimize_model(experts(is_transposed=True), "fp16"), routed()
    for name, packed_calls in (("down_proj", 4), ("gate_up_proj", 0)):
        with pytest.warns(UserWarning, match="held as floats"):
            getattr(module, name).data = getattr(module, name) * 2
        matmuls.clear()
        assert worst(module(*inputs), dequantize(module)(*inputs)) < 1e-5 and len(matmuls) == packed_calls
    assert set(explain(module).left_float) == {"gate_up_proj", "down_proj"}
    assert explain(optimize_model(module, "fp16")).formats == {"gate_up_proj": "fp16", "down_proj": "fp16"}


def test_options_name_experts_and_their_stacks():
    options = {"modules_to_not_convert": ["layers.1.mlp.experts"], "overrides": {"experts.down_proj": "sym_int8"}}
    model = mixtures.packed("mixtral", **options)
    report = explain(model)
    formats = {name: format for name, format in report.formats.items() if "experts" in name}
    assert formats == {f"{EXPERTS}.gate_up_proj": "sym_int4", f"{EXPERTS}.down_proj": "sym_int8"}
    assert report.left_float["model.layers.1.mlp.experts.down_proj"] == "named in modules_to_not_convert"
    assert not isinstance(model.model.layers[1].mlp.experts, PackedExperts)
    assert report.weight_bytes == model.get_memory_footprint(return_buffers=False)
    with pytest.raises(ValueError, match="packed already"):
        optimize_model(model, modules_to_not_convert=["experts"])


@pytest.mark.parametrize(("low_bit", "format"), [("w8a8", "sym_int8"), ("sym_int4", "sym_int4")])
def test_calibration_passes_over_experts(low_bit, format):
    report, name = explain(mixtures.packed("mixtral", low_bit, calibration=[IDS])), f"{EXPERTS}.down_proj"
    assert report.formats[name] == format and report.formats["model.layers.0.self_attn.q_proj"] == low_bit
    assert report.format_reasons.get(name) == ("w8a8 has no experts" if low_bit == "w8a8" else None)


@pytest.mark.parametrize(
    ("family", "name", "reason"),
    [
        ("gemma4_text", "0.router.proj", "scores the experts"),
        ("hunyuan_v1_moe", "0.mlp.gate.wg", "scores the experts"),
        ("qwen2_moe", "0.mlp.shared_expert_gate", "scores the experts"),
        ("qwen3_next", "0.linear_attn.in_proj_ba", "gated delta net"),
    ],
)
def test_sensitive_linears_stay_float_unless_forced(family, name, reason):
    name = f"model.layers.{name}"
    assert reason in explain(mixtures.packed(family)).left_float[name]
    assert explain(mixtures.packed(family, overrides={name: "sym_int8"})).formats[name] == "sym_int8"


def test_per_layer_embeddings_are_packed():
    model = mixtures.packed("gemma4_text")
    before = model.model.embed_tokens_per_layer.weight.clone()
    model.resize_token_embeddings(60, mean_resizing=False)
    assert explain(model).formats["model.embed_tokens_per_layer"] == "sym_int4"
    assert torch.equal(model.model.embed_tokens_per_layer.weight[:50], before)


def test_a_bad_expert_leaves_the_model_as_it_was():
    model = mixtures.build("mixtral")
    model.model.layers[1].mlp.experts.down_proj[4, 0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.down_proj: it holds NaN"):
        optimize_model(model)
    assert not explain(model).formats


def test_stacks_outside_the_interface_stay_float_with_a_warning():
    config = tf.Llama4TextConfig(**mixtures.SIZES, num_local_experts=4, intermediate_size_mlp=20, head_dim=16)
    model = tf.Llama4ForCausalLM(config)
    with pytest.warns(FallbackWarning, match="4 stacked expert tensors stay float"):
        optimize_model(model, optimize_llm=False)
    assert "experts interface" in explain(model).left_float["model.layers.0.feed_forward.experts.down_proj"]

    class Doubled(type(experts())):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    with pytest.warns(FallbackWarning, match="2 stacked expert tensors stay float"):
        module = optimize_model(mixtures.stir(Doubled(experts().config)))
    assert explain(module).left_float["down_proj"] == "Doubled has a forward of its own"
