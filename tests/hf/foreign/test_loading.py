"""Other tools' layouts keep every value, in every kind of model, under the options of `from_pretrained`."""

import gc
import json
import shutil
import warnings
from pathlib import Path

import pytest
import tiny
import torch
import transformers as tf
from foreign_files import LINEARS, Awq, Fp8, Gptq, IntQuantized, PackQuantized, edit_config, edit_tensors, write
from gguf_files import small_model, write_gguf
from safetensors.torch import load_file, save_file

import ipex_lowbit
from ipex_lowbit import AutoModelForCausalLM, CheckpointError, LowBitConfig, dequantize, explain, optimize_model
from ipex_lowbit.hf.foreign import repacking

UP = "model.layers.0.mlp.up_proj"


def load(folder, kind=AutoModelForCausalLM, **options):
    return kind.from_pretrained(folder, **{"load_in_low_bit": "auto"} | options)


def assert_same_weights(model, stock):
    """The writers' scales have few enough bits that nothing at all is rounded."""
    got, expected = dequantize(model).state_dict(), stock.state_dict()
    assert got.keys() == expected.keys()
    for key, tensor in expected.items():
        assert torch.equal(got[key], tensor), key


def assert_runs_fused(model, stock, family="llama", bound=0.04):
    assert tiny.error(tiny.result(model, tiny.inputs(family)), tiny.result(stock, tiny.inputs(family))) < bound
    tiny.assert_fused(model)


def assert_reloads(model, folder, kind=AutoModelForCausalLM, family="llama"):
    model.save_low_bit(folder)
    again = load(folder, kind)
    assert torch.equal(tiny.result(again, tiny.inputs(family)), tiny.result(model, tiny.inputs(family)))
    assert explain(again).formats == explain(model).formats


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "quantized"


METHODS = {
    "gptq": (Gptq(), "sym_int4"),
    "gptq-asymmetric": (Gptq(group_size=64, sym=False), "asym_int4"),
    "gptq-v2": (Gptq(group_size=128, sym=False, checkpoint_format="gptq_v2"), "asym_int4"),
    "gptq-desc_act": (Gptq(desc_act=True), "sym_int4"),
    "gptq-2bit": (Gptq(2, sym=False), "sym_int4"),
    "gptq-3bit": (Gptq(3, -1, sym=False), "sym_int4"),
    "gptq-8bit": (Gptq(8, desc_act=True), "sym_int8"),
    "awq": (Awq(), "asym_int4"),
    "pack": (PackQuantized(group_size=-1), "sym_int4"),
    "pack-asymmetric-actorder": (PackQuantized(sym=False, actorder="group"), "asym_int4"),
    "pack-5bit": (PackQuantized(5, sym=False), "asym_int5"),
    "pack-6bit": (PackQuantized(6, sym=False), "sym_int8"),
    "pack-8bit": (PackQuantized(8, -1), "sym_int8"),
    "w8a8": (IntQuantized(), "w8a8"),
    "fp8-tensor": (Fp8("tensor"), "fp8_e4m3"),
    "fp8-channel": (Fp8("channel"), "fp8_e4m3"),
    "fp8-tiles": (Fp8([64, 32]), "fp8_e4m3"),
}


@pytest.mark.parametrize("name", METHODS)
def test_each_layout_keeps_its_values(folder, tmp_path, name, monkeypatch):
    monkeypatch.setattr(repacking, "_WEIGHTS_AT_ONCE", 4096)  # Each matrix is then repacked in several parts.
    method, format = METHODS[name]
    stock = write(folder, tiny.build("llama-biased").half(), method)
    model, report = load(folder, output_loading_info=True)
    assert not any(report.values())
    assert set(explain(model).formats.values()) == {format, "fp16"} and not explain(model).format_reasons
    assert_same_weights(model, stock)
    assert_runs_fused(model, stock)
    assert_reloads(model, tmp_path / "saved")


@pytest.mark.parametrize("method", [Gptq(8), IntQuantized(), IntQuantized(static=True)])
def test_the_code_of_minus_128_on_every_instruction_set(folder, level, method):
    """Our own rounding stops at -127."""
    stock = write(folder, tiny.build("llama"), method)
    linear, x = load(folder).get_submodule(UP), torch.randint(-127, 128, (5, 72)).float()
    x[:, ::32] = -127  # Each block's step is then the same, and rounding the inputs is exact.
    x *= float(linear.static_scale if getattr(method, "static", False) else 1)
    torch.testing.assert_close(linear(x), stock.get_submodule(UP)(x), rtol=1e-5, atol=1e-3)


def test_fused_layers_round_by_each_linears_own_static_step(folder):
    write(folder, tiny.build("llama"), IntQuantized(static=True))
    fused, plain = load(folder, kv_cache="fp32"), load(folder, optimize_model=False)
    ids = tiny.text(1, 2, padded=False)
    assert tiny.error(tiny.result(fused, ids), tiny.result(plain, ids)) < 1e-4
    tiny.assert_fused(fused)


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("mixtral", Gptq()),
        ("qwen3-moe", Fp8([32, 32])),
        ("qwen3-moe", PackQuantized(sym=False)),
        ("mixtral", IntQuantized()),
    ],
)
def test_experts_go_into_stacks(folder, tmp_path, family, method):
    stock = write(folder, tiny.build(family), method)
    model = load(folder)
    assert {"model.layers.1.mlp.experts.gate_up_proj", "model.layers.1.mlp.experts.down_proj"} < explain(
        model
    ).formats.keys()
    assert_same_weights(model, stock)
    assert_reloads(model, tmp_path / "saved")
    tiny.assert_fused(model)


def test_a_quantized_router_and_experts_of_two_widths(folder):
    method = Gptq(sym=False, dynamic={r"+:.*\.w3": {"bits": 8, "sym": True}})
    stock = write(folder, tiny.build("mixtral"), method, r"layers.*weight$", {".w3": Gptq(8)})
    model = load(folder)
    assert explain(model).formats["model.layers.0.mlp.experts.gate_up_proj"] == "sym_int8"
    assert_same_weights(model, stock)


def test_experts_under_the_names_that_tools_give_any_stack(folder):
    stock = write(folder, tiny.build("mixtral"), Awq())

    def rename(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            new = key.replace("block_sparse_moe", "mlp").replace("w1", "gate_proj").replace("w3", "up_proj")
            tensors[new.replace("w2", "down_proj")] = tensors.pop(key)

    edit_tensors(folder, rename)
    assert_same_weights(load(folder), stock)


def test_gptqmodels_words(folder):
    """It takes 1 from each zero point by subtracting from the whole word, and its words may be of 16 bits."""
    stock = write(folder, tiny.build("llama", intermediate_size=96), Gptq(sym=False, checkpoint_format="gptq_v2"))

    def to_v1(tensors):
        for key, words in tensors.items():
            if key.endswith("qzeros"):
                tensors[key] = words.view(torch.int16) - 0x1111
            elif key.endswith("qweight"):
                tensors[key] = words.T.contiguous().view(torch.int16).T

    edit_tensors(folder, to_v1)
    changes = {"checkpoint_format": "gptq", "meta": {"quantizer": ["gptqmodel:2.2.0"]}}
    edit_config(folder, lambda config: config["quantization_config"].update(changes))
    assert_same_weights(load(folder), stock)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_fp8_with_exponents_for_scales(folder, dtype):
    def method(shape):
        parts, _ = Fp8("channel")(shape)
        exponents = torch.randint(115, 119, (shape[0], 1), dtype=torch.uint8)
        values = parts["weight"].float() * 2.0 ** (exponents.float() - 127)
        return parts | {"weight_scale": exponents.view(dtype)}, values

    method.config = {"quant_method": "fbgemm_fp8"}
    stock = write(folder, tiny.build("llama"), method)
    assert_same_weights(load(folder), stock)


@pytest.mark.parametrize("transposed", [False, True])
def test_stacks_that_are_stored_whole_in_fp8(folder, transposed):
    stock, method = tiny.build("qwen3-moe"), Fp8([32, 32])
    stock.save_pretrained(folder, save_original_format=False)

    def quantize(tensors):
        for key in [key for key in tensors if tensors[key].ndim == 3]:
            parts, values = zip(*(method(each.shape) for each in tensors[key]), strict=True)
            stock.get_parameter(key).copy_(torch.stack(values))
            stacks = {key + part[6:]: torch.stack([each[part] for each in parts]) for part in parts[0]}
            tensors.update({name: each.mT if transposed else each for name, each in stacks.items()})

    edit_tensors(folder, quantize)
    edit_config(folder, lambda config: config.update(quantization_config=method.config))
    assert_same_weights(load(folder), stock)


def write_gpt_oss(folder):
    tiny.build("gpt-oss", hidden_size=64, intermediate_size=96).bfloat16().save_pretrained(folder)

    def quantize(tensors):
        for key in [key for key in tensors if tensors[key].ndim == 3]:
            experts, inputs, outputs = tensors.pop(key).shape
            tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.randint(120, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
            tensors[f"{key}_scales"][0, 0, 0] = 40  # This is far below fp16's range.

    edit_tensors(folder, quantize)
    edit_config(folder, lambda config: config.update(quantization_config={"quant_method": "mxfp4"}))


def test_gpt_oss_as_transformers_dequantizes_it(folder, tmp_path):
    write_gpt_oss(folder)
    stock = tf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=tf.Mxfp4Config(dequantize=True))
    model = AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)
    assert set(explain(model).formats.values()) == {"mxfp4", "bf16"}
    assert_same_weights(model, torch.nn.Module.float(stock))
    assert_reloads(model, tmp_path / "saved")
    tiny.assert_fused(model)

    edit_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.experts.down_proj_scales"][1, 2].fill_(255))
    with pytest.raises(CheckpointError, match="down_proj hold NaN"):
        load(folder)
    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.0.mlp.experts.down_proj_scales"))
    with pytest.raises(CheckpointError, match=r"missing the tensor .*down_proj_scales"):
        load(folder)


@pytest.mark.parametrize("family", ["qwen2.5-vl", "gemma3-vision"])
def test_vision_language_models_with_renamed_keys(folder, tmp_path, family):
    stock = write(folder, tiny.build(family).bfloat16(), Awq(), r"^(language_model\.)?model\.layers.*weight$")
    model = load(folder, kind := ipex_lowbit.AutoModelForImageTextToText)
    assert explain(model).formats["model.language_model.layers.0.mlp.up_proj"] == "asym_int4"
    assert_same_weights(model, stock)
    assert_runs_fused(model, stock, family)
    assert_reloads(model, tmp_path / "saved", kind, family)


OTHER_MODELS = {
    "AutoModel": lambda: tiny.build("bert"),
    "AutoModelForSpeechSeq2Seq": lambda: tiny.build("whisper"),
    "AutoModelForCausalLM": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(**tiny.WORDS, n_embd=48, n_layer=1, n_head=2)),
    "AutoModelForMaskedLM": lambda: tf.BertForMaskedLM(tf.BertConfig(**tiny.ENCODER)),
    "AutoModelForSeq2SeqLM": lambda: tf.T5ForConditionalGeneration(
        tf.T5Config(**tiny.WORDS, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=2)
    ),
}


@pytest.mark.parametrize("kind", OTHER_MODELS)
def test_other_auto_classes(folder, kind):
    stock = write(folder, OTHER_MODELS[kind]().half(), Gptq())
    assert_same_weights(load(folder, getattr(ipex_lowbit, kind)), stock)


def test_a_weight_that_transformers_splits(folder):
    config = tf.NomicBertConfig(**tiny.ENCODER)
    stock = write(folder, tf.AutoModel.from_config(config), Gptq(desc_act=True))
    assert any("Wqkv.qweight" in key for key in load_file(folder / "model.safetensors"))
    assert_same_weights(load(folder, ipex_lowbit.AutoModel), stock)


def test_another_head_than_the_checkpoints(folder):
    stock = write(folder, tiny.build("llama-biased"), Gptq(), f"{LINEARS}|lm_head")
    assert_same_weights(load(folder, ipex_lowbit.AutoModel), stock.model)
    classifier = load(folder, ipex_lowbit.AutoModelForSequenceClassification, num_labels=3)
    assert_same_weights(classifier.model, stock.model)
    assert classifier(**tiny.text()).logits.isfinite().all() and classifier.score.weight.shape == (3, 72)


@pytest.mark.parametrize(
    ("dtype", "format"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16"), (torch.float32, None)]
)
def test_float_weights_keep_their_values_and_ties(folder, dtype, format):
    stock = write(folder, tiny.build("llama").to(dtype), Gptq(), others={"o_proj": None})
    model = load(folder)
    assert {explain(model).formats.get(name) for name in ("lm_head", "model.layers.0.self_attn.o_proj")} == {format}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_weights(model, stock)
    formats = explain(model).formats
    assert explain(optimize_model(model, kv_cache="fp8")).formats == formats
    rounded = explain(load(folder, overrides={"lm_head": "sym_int8"})).formats
    assert rounded["lm_head"] == rounded["model.embed_tokens"] == "sym_int8"


def test_float32_that_holds_16_bit_values(folder):
    stock = write(folder, tiny.build("llama").bfloat16().float(), Gptq())
    model = load(folder)
    assert explain(model).formats["lm_head"] in ("fp16", "bf16")
    assert_same_weights(model, stock)


def test_a_quantized_embedding_stays_tied(folder):
    stock = write(folder, tiny.build("llama"), PackQuantized(), f"{LINEARS}|embed_tokens")
    model = load(folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_weights(model, stock)


def test_a_quantized_head_is_untied(folder, tmp_path):
    stock = write(folder, tiny.build("llama", tie_word_embeddings=False).half(), Gptq(), f"{LINEARS}|lm_head")
    edit_config(folder, lambda config: config.update(tie_word_embeddings=True))
    assert_same_weights(model := load(folder), stock)
    assert_reloads(model, tmp_path / "saved")


def test_modules_to_not_convert_get_the_values_as_floats(folder):
    stock = write(folder, tiny.build("llama").half(), Gptq(sym=False, desc_act=True))
    model = load(folder, modules_to_not_convert=["up_proj", "lm_head"])
    assert {UP, "lm_head"} <= explain(model).left_float.keys()
    assert_same_weights(model, stock)


def test_options(folder):
    stock = write(folder, tiny.build("llama").half(), Gptq())
    model = AutoModelForCausalLM.from_pretrained(folder, kv_cache="fp8", device_map="auto", use_cache=False)
    assert explain(model).kv_cache == "fp8_e4m3" and model.dtype == torch.float32 and not model.config.use_cache
    assert type(model.config.quantization_config) is LowBitConfig and model.name_or_path == str(folder)
    assert_same_weights(model, stock)
    assert load(folder, dtype="auto").dtype == torch.float16
    assert load(folder, attn_implementation="eager").config._attn_implementation == "eager"
    model = load(folder, dtype=torch.bfloat16, config=tf.AutoConfig.from_pretrained(folder))
    assert model.dtype == torch.bfloat16 and torch.equal(dequantize(model).lm_head.weight, stock.lm_head.weight)


def test_a_device_map(folder, device):
    stock = write(folder, tiny.build("llama").half(), Gptq(desc_act=True))
    model = load(folder, device_map=str(device))
    assert {(each.device, each.dtype) for each in model.parameters()} == {(device, torch.float16)}
    assert_same_weights(model.cpu(), stock)


@pytest.mark.parametrize(
    ("method", "options", "format"),
    [
        (Awq(), {"load_in_4bit": True}, "asym_int4"),
        (Gptq(), {"load_in_low_bit": "asym_int4"}, "asym_int4"),
        (Gptq(), {"quantization_config": LowBitConfig()}, "sym_int4"),
        (Fp8("tensor"), {"load_in_low_bit": "fp8"}, "fp8_e4m3"),
        (IntQuantized(), {"load_in_low_bit": "sym_int8"}, "sym_int8"),
    ],
)
def test_ways_to_ask_for_the_checkpoints_values(folder, method, options, format):
    stock = write(folder, tiny.build("llama"), method)
    model = AutoModelForCausalLM.from_pretrained(folder, **options)
    assert explain(model).formats[UP] == format
    assert_same_weights(model, stock)


def test_auto_on_float_and_low_bit_checkpoints(folder, tmp_path):
    tiny.build("llama").save_pretrained(folder)
    (folder / "quantize_config.json").write_text('{"bits": 4}')  # It was left over from another model.
    assert explain(load(folder)).formats[UP] == "sym_int4"
    assert_reloads(load(folder, load_in_low_bit="nf4"), tmp_path / "saved")


def test_auto_on_a_gguf_file(tmp_path):
    path = write_gguf(tmp_path, small_model())
    expected = explain(AutoModelForCausalLM.from_gguf(path)[0]).formats
    assert explain(load(path.parent, gguf_file=path.name)).formats == explain(load(path)).formats == expected


def test_a_model_that_brings_its_own_code(folder):
    stock = write(folder, tiny.build("llama").half(), Gptq())
    (folder / "own.py").write_text(
        "import transformers\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own_gptq'\n"
        "class OwnModel(transformers.LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(folder, lambda config: config.update(model_type="own_gptq", auto_map=auto_map))
    model = load(folder, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel"
    assert_same_weights(model, stock)


def as_shards(folder):
    """Puts the tensors of each linear in different files."""
    tensors, names = load_file(folder / "model.safetensors"), [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    weight_map = {key: names[index % 2] for index, key in enumerate(sorted(tensors))}
    for name in names:
        save_file({key: each for key, each in tensors.items() if weight_map[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "model.safetensors").unlink()


def as_pickle(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def as_early_autogptq(folder):
    """It kept its settings apart, named the file after them, and gave every linear a bias."""
    edit_tensors(folder, lambda tensors: tensors.update({f"{UP}.bias": torch.zeros(100)}))
    edit_config(folder, lambda config: config.pop("quantization_config"))
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32, "desc_act": False}))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize("arrange", [as_shards, as_pickle, as_early_autogptq])
def test_arrangements_of_files(folder, tmp_path, arrange, on_hub):
    stock, options = write(folder, tiny.build("llama").half(), Gptq()), {}
    arrange(folder)
    if on_hub:
        repository, commit = tmp_path / "cache" / "models--someone--model", "0" * 40
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(commit)
        folder, options = "someone/model", {"cache_dir": tmp_path / "cache", "local_files_only": True}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = load(folder, **options)
    assert_same_weights(model, stock)
    assert_reloads(model, tmp_path / "saved")


def test_early_autoawq_keeps_its_settings_apart(folder):
    stock = write(folder, tiny.build("llama"), Awq())
    edit_config(folder, lambda config: config.pop("quantization_config"))
    (folder / "quant_config.json").write_text(json.dumps({"w_bit": 4, "q_group_size": 32, "version": "GEMM"}))
    assert_same_weights(load(folder), stock)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_the_model_holds_none_of_the_files(folder):
    write(folder, tiny.build("mixtral").half(), Gptq())
    model = load(folder)
    gc.collect()
    assert str(folder / "model.safetensors") not in Path("/proc/self/maps").read_text()
    assert not {"state_dict", "mark_tied_weights_as_initialized", "_get_dtype_plan"} & vars(model).keys()
