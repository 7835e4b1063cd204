"""optimize_model, the Auto classes, explain and dequantize."""

import copy
import functools
import io
import subprocess
import sys

import pytest
import tiny
import torch
import transformers
from tiny import assert_fused, assert_same_state, error, result, snapshot
from torch import nn

import ipex_lowbit.transformers
from ipex_lowbit import AutoModelForCausalLM, FallbackWarning, LowBitConfig, dequantize, explain, optimize_model
from ipex_lowbit.backends.cpu import library


@pytest.fixture
def folder(tmp_path):
    tiny.build("llama").half().save_pretrained(tmp_path)
    return tmp_path


def test_defaults():
    model = tiny.build("llama")
    assert optimize_model(model) is model and not any(each.requires_grad for each in model.parameters())
    report = explain(model)
    assert report.formats["model.layers.0.mlp.up_proj"] == "sym_int4" and report.formats["lm_head"] == "sym_int8"
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (
        report.weight_bytes == sum(each.nbytes for each in model.parameters()) and 0.99 < report.quantized_fraction < 1
    )
    assert model(**tiny.text()).logits.shape == (3, 21, tiny.VOCABULARY)
    assert "an output head keeps 8 bits" in str(report)
    assert_fused(model)


@pytest.mark.parametrize("family", ["siglip", "mllama", "internvl-chat", "idefics3"])
def test_vision_keeps_eight_bits_unless_forced(family):
    formats = explain(optimize_model(tiny.build(family, tie_word_embeddings=False))).formats
    for name, format in formats.items():
        in_language_model = family != "siglip" and ("language_model" in name or "text_model" in name)
        assert format == ("sym_int4" if in_language_model else "sym_int8"), name
    assert set(explain(optimize_model(tiny.build(family), overrides={"*": "sym_int4"})).formats.values()) == {
        "sym_int4"
    }


def test_names_and_globs(backend):
    overrides = {"mlp": "fp16", "*.down_proj": "sym_int8", "lm_head": "sym_int4"}
    model = optimize_model(
        tiny.build("llama", num_hidden_layers=11), modules_to_not_convert=["layers.1", "q_proj"], overrides=overrides
    )
    formats = explain(model).formats
    assert not any(".layers.1." in name or "q_proj" in name for name in formats)
    assert [formats[f"model.layers.10.{name}"] for name in ("self_attn.k_proj", "mlp.up_proj", "mlp.down_proj")] == [
        "sym_int4",
        "fp16",
        "sym_int8",
    ]
    assert formats["model.embed_tokens"] == "sym_int4"
    assert explain(model).left_float["model.layers.0.self_attn.q_proj"] == "named in modules_to_not_convert"
    assert error(result(model, tiny.text()), result(dequantize(model), tiny.text())) < 0.04
    assert_fused(model, backend)


def test_skipping_a_tied_head_keeps_the_tie():
    model = optimize_model(tiny.build("llama"), modules_to_not_convert=["lm_head"])
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.lm_head.weight.is_floating_point()


def test_either_half_alone():
    before = snapshot(tiny.build("llama"))
    fused_only = optimize_model(tiny.build("llama"), None)
    assert_same_state(fused_only, before)
    assert_fused(fused_only)
    report = explain(optimize_model(tiny.build("llama"), optimize_llm=False))
    assert (report.fused_blocks, report.total_blocks) == (0, 2) and report.quantized_fraction > 0.99


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"low_bit": "int4"}, "did you mean 'sym_int4'.*nf4"),
        ({"low_bit": 4}, "sym_int8"),
        ({"kv_cache": "int3"}, "fp8_e4m3"),
        ({"kv_cache": "sym_int8", "optimize_llm": False}, "needs a fused decoder"),
        ({"modules_to_not_convert": ["proj"]}, "'proj'.*q_proj"),
        ({"modules_to_not_convert": [3]}, "list of names"),
        ({"overrides": {"fc1": "sym_int8"}}, "'fc1'.*down_proj"),
        ({"overrides": {"mlp": "q4"}}, "'q4'"),
        ({"overrides": ["mlp"]}, "a dict"),
        ({"smooth_alpha": 2}, "from 0 to 1"),
        ({"static_activations": ["qkv"]}, "w8a8 only"),
        ({"low_bit": "w8a8", "static_activations": ["q"]}, "qkv, out, up, down"),
        ({"kv_cach": "fp8"}, "did you mean 'kv_cache'"),
        ({"imatrix": "file"}, "'imatrix' is not supported.*calibration"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = tiny.build("llama")
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        optimize_model(model, **options)
    assert_same_state(model, before)
    assert explain(model).fused_blocks == 0 and not hasattr(model.config, "quantization_config")


def test_non_finite_weights_are_named(tmp_path, backend):
    model = tiny.build("llama")
    model.model.layers[1].mlp.down_proj.weight[3, 5] = torch.nan
    before = snapshot(model)
    model.save_pretrained(tmp_path)
    for convert in (
        lambda: optimize_model(model),
        lambda: AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True),
    ):
        with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.down_proj\.weight.*NaN"):
            convert()
    assert_same_state(model, before)


def test_second_calls():
    options = {"low_bit": "sym_int8", "modules_to_not_convert": ["o_proj"], "lightweight_bmm": True}
    model = optimize_model(tiny.build("llama"), **options)
    before = snapshot(model)
    optimize_model(model, **options)
    for other in ({}, {"low_bit": "nf4"}, {"low_bit": "sym_int8", "overrides": {"mlp": "nf4"}}):
        with pytest.raises(ValueError, match="sym_int8 already"):
            optimize_model(model, **other)
    assert optimize_model(model, kv_cache="fp8")(**tiny.text()).cache.layers[0].codec.name == "fp8_e4m3"
    assert_same_state(model, before)


def test_a_second_call_keeps_what_it_leaves_out():
    model = optimize_model(tiny.build("llama-biased"), optimize_llm=False, modules_to_not_convert=["lm_head"])
    before = snapshot(model)
    with pytest.raises(ValueError, match="down_proj is packed already"):
        optimize_model(model, modules_to_not_convert=["down_proj"])
    assert explain(optimize_model(model, kv_cache="fp32")).fused_blocks == 0
    assert_fused(optimize_model(model))
    assert_same_state(model, before)


def test_a_mismatched_head_is_transformers_to_judge(tmp_path):
    transformers.LlamaForSequenceClassification(tiny.DECODERS["llama"]()).save_pretrained(tmp_path)
    load = functools.partial(
        ipex_lowbit.AutoModelForSequenceClassification.from_pretrained, tmp_path, num_labels=5, load_in_4bit=True
    )
    assert load(ignore_mismatched_sizes=True)(**tiny.text()).logits.shape == (3, 5)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        load()


def test_a_buffer_that_takes_its_dtype_from_a_linear(tmp_path):
    model = tiny.stir(
        transformers.Swinv2Model(transformers.Swinv2Config(image_size=28, embed_dim=32, depths=[1], num_heads=[2]))
    )
    model.save_pretrained(tmp_path)
    loaded, images = ipex_lowbit.AutoModel.from_pretrained(tmp_path, load_in_low_bit="fp16"), tiny.pixels(1, 3, 28, 28)
    assert error(loaded(images).last_hidden_state, model(images).last_hidden_state) < 5e-3


def test_a_twin_from_the_same_config_stays_stock():
    config = tiny.DECODERS["llama"]()
    optimize_model(transformers.LlamaForCausalLM(config))
    assert not hasattr(config, "quantization_config")


def test_loading_equals_optimizing(folder, backend):
    expected = snapshot(optimize_model(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)))
    for model in (
        AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True),
        AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="sym_int4", device_map="cpu", use_cache=True),
        transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=LowBitConfig(), dtype=torch.float32
        ),
    ):
        assert_same_state(model, expected)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert_fused(model, backend)


@pytest.mark.parametrize("family", [name for name in tiny.FAMILIES if not name.startswith("intern-vit")])
def test_every_family_loads_as_it_optimizes(family, tmp_path):
    model, given = tiny.build(family), tiny.inputs(family)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, quantization_config=LowBitConfig())
    assert torch.equal(result(loaded, given), result(optimize_model(model), given))
    assert_fused(loaded)


def test_an_fp16_checkpoint_is_not_rounded_through_bf16(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="fp16", dtype=torch.bfloat16)
    assert torch.equal(model.lm_head.dequantized(), tiny.build("llama").lm_head.weight.half().float())
    assert model(**tiny.text()).logits.dtype == torch.bfloat16


def test_loading_leaves_no_file_mapped_and_a_stock_twin_alone(folder):
    AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True, dtype=torch.float16)
    if sys.platform == "linux":
        with open("/proc/self/maps") as maps:
            assert str(folder) not in maps.read()
    twin = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    twin.model.layers[0].mlp.up_proj.weight.fill_(3)
    AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)
    assert (twin.model.layers[0].mlp.up_proj.weight == 3).all()


def test_auto_classes(folder):
    assert ipex_lowbit.transformers.AutoModelForCausalLM is AutoModelForCausalLM
    assert explain(AutoModelForCausalLM.from_pretrained(folder)).quantized_fraction == 0
    assert (
        explain(AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True, optimize_model=False)).fused_blocks == 0
    )
    classifier = ipex_lowbit.AutoModelForSequenceClassification.from_pretrained(folder, load_in_4bit=True)
    assert classifier(**tiny.text()).logits.isfinite().all() and "score" in explain(classifier).left_float
    with pytest.raises(ValueError, match="conflict"):
        AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True, load_in_low_bit="nf4")


def test_casts_spare_packed_weights_and_rope():
    model = optimize_model(tiny.build("llama"), "w8a8", calibration=[tiny.text()])

    def tensors():
        return {
            name: each for name, each in (*model.state_dict().items(), *model.named_buffers()) if "norm" not in name
        }

    kept = {name: each.clone() for name, each in tensors().items()}
    for cast, dtype in ((model.half, torch.float16), (model.bfloat16, torch.bfloat16), (model.float, torch.float32)):
        assert cast()(**tiny.text()).logits.dtype == dtype
        assert all(torch.equal(kept[name], each) for name, each in tensors().items())
    assert_fused(model)


def test_copies_and_edits_leave_no_stale_pointer():
    model, given = optimize_model(tiny.build("llama"), "sym_int8"), tiny.text()
    expected, file = result(model, given), io.BytesIO()
    torch.save(model, file)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    other = optimize_model(tiny.stir(tiny.build("llama")), "sym_int8")
    for assign in (False, True):
        model.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
        assert torch.equal(result(model, given), result(other, given))
        other.model.layers[0].input_layernorm.weight.data = torch.rand(72)
    for each in copies:
        assert torch.equal(result(each, given), expected) and each.half().dtype == torch.float16
        assert_fused(each)
    assert model.dtype == torch.float32


def test_dequantize_gives_a_stock_model(tmp_path):
    model = optimize_model(tiny.build("gemma3"), cpu_embedding=True).half()
    before, stock = snapshot(model), dequantize(model)
    assert_same_state(model, before)
    assert (
        snapshot(stock)[1] == snapshot(tiny.build("gemma3"))[1]
        and stock.lm_head.weight is stock.model.embed_tokens.weight
    )
    assert not any(name in vars(each) for each in stock.modules() for name in ("forward", "_apply", "generate"))
    stock.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert_same_state(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), snapshot(stock))


@pytest.mark.parametrize("width", [1, 100, 576, 4304])
def test_any_width_in_a_bare_module(width, backend):
    model = optimize_model(
        nn.Sequential(nn.Embedding(9, width), nn.Linear(width, 7), nn.ReLU(), nn.Linear(7, width)), "fp8"
    )
    assert len(explain(model).formats) == 3 and explain(model).backend == backend
    assert error(model(torch.arange(9)), dequantize(model)(torch.arange(9))) < 1e-5


def test_bad_inputs_raise(backend):
    model = optimize_model(tiny.build("llama"))
    for bad in (-1, tiny.VOCABULARY, 2**40):
        with pytest.raises(IndexError, match=f"id {bad} is outside"):
            model(torch.tensor([[3, bad]]))
    for call in (
        lambda: model(torch.ones(1, 2)),
        lambda: model.lm_head(torch.ones(3, 71)),
    ):
        with pytest.raises(ValueError):
            call()
    with pytest.raises(ValueError, match="takes floats"):
        model.model.layers[0].mlp.up_proj.weight.data = torch.zeros(100, 3, dtype=torch.uint8)


def test_without_the_core_torch_runs_with_a_warning(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "PATH", tmp_path / "absent.so")
    monkeypatch.setattr(library, "cores", library.cores.__wrapped__)
    with pytest.warns(FallbackWarning, match="native core is missing"):
        assert library.core.__wrapped__() is None


def test_the_level_can_be_lowered(monkeypatch):
    monkeypatch.setenv("IPEX_LOWBIT_CPU", "portable")
    assert library.core.__wrapped__().level_name == "portable"
    monkeypatch.setenv("IPEX_LOWBIT_CPU", "sse")
    with pytest.raises(ValueError, match="avx2"):
        library.core.__wrapped__()


def test_a_level_that_fails_its_self_test_is_passed_over(monkeypatch):
    *lower, highest = library.cores()
    monkeypatch.setattr(
        "ipex_lowbit.backends.cpu.self_test.failure", lambda core: "wrong" if core.level_name == highest else None
    )
    with pytest.warns(FallbackWarning, match="self-test"):
        assert getattr(library.core.__wrapped__(), "level_name", None) == (lower or [None])[-1]


def test_no_class_is_changed():
    script = """
import torch, transformers as tf
from transformers.models.llama import modeling_llama as llama
classes = [torch.nn.Module, torch.nn.Linear, tf.PreTrainedModel, tf.GenerationMixin, tf.DynamicCache,
           tf.TopPLogitsWarper, llama.LlamaDecoderLayer, llama.LlamaAttention]
before = [dict(vars(each)) for each in classes]
import ipex_lowbit.transformers
layer = llama.LlamaDecoderLayer(tf.LlamaConfig(hidden_size=64, intermediate_size=64, num_attention_heads=2), 0)
ipex_lowbit.optimize_model(layer)
assert before == [dict(vars(each)) for each in classes]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
