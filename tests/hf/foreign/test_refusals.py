"""Variants that are not read, options that would round twice, and damaged files are each refused by their cause."""

import shutil

import peft
import pytest
import tiny
import torch
import transformers
from foreign_files import FIXTURES, Awq, Fp8, Gptq, IntQuantized, PackQuantized, edit_config, edit_tensors, write
from safetensors.torch import load_file

from ipex_lowbit import AutoModelForCausalLM, CheckpointError

UP = "model.layers.0.mlp.up_proj"
METHODS = {
    "gptq": Gptq(),
    "desc_act": Gptq(desc_act=True),
    "gptq8": Gptq(8),
    "asymmetric8": Gptq(8, sym=False),
    "awq": Awq(),
    "pack": PackQuantized(sym=False, actorder="group"),
    "w8a8": IntQuantized(static=True),
    "fp8": Fp8([64, 32]),
    "experts": Gptq(),
    "experts-desc_act": Gptq(desc_act=True),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return tmp_path_factory.mktemp("originals")


@pytest.fixture
def folder(originals, tmp_path, kind):
    if not (originals / kind).exists():
        write(originals / kind, tiny.build("mixtral" if "experts" in kind else "llama-biased").half(), METHODS[kind])
    return shutil.copytree(originals / kind, tmp_path / kind)


def assert_refused(folder, cause, **options):
    with pytest.raises(CheckpointError, match=cause):
        AutoModelForCausalLM.from_pretrained(folder, **options or {"load_in_low_bit": "auto"})


@pytest.mark.parametrize(
    ("kind", "options", "cause"),
    [
        ("gptq", {"load_in_low_bit": "nf4"}, "load_in_low_bit='auto'.*nf4"),
        ("gptq", {"load_in_low_bit": "rot4"}, "load_in_low_bit='auto'.*rot4"),
        ("awq", {"load_in_low_bit": "sym_int4"}, "asym_int4.*load_in_low_bit='auto'"),
        ("gptq8", {"load_in_4bit": True}, "load_in_low_bit='auto'.*load_in_4bit"),
        ("gptq", {"load_in_4bit": True, "overrides": {"up_proj": "sym_int8"}}, "overrides.*up_proj"),
        ("gptq", {"load_in_4bit": True, "calibration": [torch.ones(1, 2)]}, "calibration needs the float"),
        ("awq", {"overrides": {"lm_head": "rot4"}}, "rot4 and rot3 need the float"),
        ("asymmetric8", {}, "asymmetric weights of 8 bits"),
        ("experts-desc_act", {}, "g_idx that is not sorted.*expert"),
    ],
)
def test_what_cannot_be_kept(folder, options, cause):
    assert_refused(folder, cause, **options)


@pytest.mark.parametrize("kind", ["gptq"])
def test_load_low_bit_names_the_way(folder):
    with pytest.raises(CheckpointError, match=r"gptq.*load_in_low_bit='auto'"):
        AutoModelForCausalLM.load_low_bit(folder)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"is_marlin_format": True}, "marlin"),
        ("gptq", {"format": "gptq_p"}, "gptq_p"),
        ("gptq", {"group_size": 16}, "group size 16"),
        ("gptq", {"group_size": 64}, "contradict the config's group_size"),
        ("gptq", {"group_size": "128"}, "malformed: group_size"),
        ("gptq", {"group_size": 0}, "malformed: group_size"),
        ("gptq", {"bits": 8}, "qweight has shape.*8 bits"),
        ("gptq", {"bits": 5}, "5 bits"),
        ("gptq", {"bits": None}, "malformed: bits"),
        ("gptq", {"dynamic": {"x": 3}}, "malformed"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "qzeros contradicts the config"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"quant_method": "awq"}, "g_idx in a module of AWQ"),
        ("gptq", {"quant_method": "fp8"}, "packed tensors from GPTQ"),
        ("gptq", {"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "auto_round:mlx"),
        ("gptq", {"quant_method": "auto-round", "data_type": "nv_fp"}, "nv_fp"),
        ("awq", {"version": "GEMV"}, "gemv"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"quant_method": "gptq"}, "qweight has shape"),
        ("pack", {"format": "marlin-24"}, "marlin-24"),
        ("pack", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("pack", {"transform_config": {"config_groups": {"u": {}}}}, "transform"),
        ("pack", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("pack", {"config_groups": {}}, "config_groups"),
        ("pack", {"weights": {"group_size": 16}}, "group size 16"),
        ("pack", {"weights": {"group_size": 64}}, "weight_scale has shape"),
        ("pack", {"weights": {"num_bits": 8}}, "num_bits"),
        ("pack", {"weights": {"symmetric": True}}, "contradicts the config's symmetric"),
        ("w8a8", {"weights": {"num_bits": 4}}, "beyond the config's 4 bits"),
        ("fp8", {"weight_block_size": [128, 128]}, "weight_scale_inv has shape"),
        ("fp8", {"weight_block_size": None}, "no weight_block_size"),
        ("fp8", {"weight_block_size": [0]}, "malformed: weight_block_size"),
    ],
)
def test_settings(folder, changes, cause):
    def change(config):
        settings = config["quantization_config"]
        (settings["config_groups"]["group_0"]["weights"] if "weights" in changes else settings).update(
            changes.get("weights", changes)
        )

    edit_config(folder, change)
    assert_refused(folder, cause)


def with_first(value):
    def change(tensor):
        changed = tensor.float()
        changed.view(-1)[0] = value
        return changed.to(tensor.dtype)

    return change


EXPERT = "model.layers.0.block_sparse_moe.experts.3.w3"


@pytest.mark.parametrize(
    ("kind", "key", "change", "cause"),
    [
        *(
            ("gptq", f"{UP}.{part}", None, f"missing the tensor {UP}.{part}")
            for part in ("qweight", "qzeros", "scales", "bias")
        ),
        ("gptq", f"{UP}.", None, f"missing the tensor {UP}.bias, {UP}.weight"),
        ("gptq", "model.norm.weight", None, "missing the tensor model.norm.weight"),
        ("gptq", "lm_head.weight", None, "missing the tensor lm_head.weight"),
        ("gptq", "lm_head.weight", lambda x: x[1:], "lm_head.weight has shape"),
        ("gptq", "lm_head.weight", with_first(torch.nan), "lm_head.weight.*NaN"),
        ("gptq", "lm_head.weight", lambda x: x.to(torch.int8), "lm_head.weight is int8"),
        ("gptq", "lm_head.bias", lambda _: torch.ones(101), "lm_head.bias, for which"),
        ("gptq", f"{UP}.weight", lambda _: torch.ones(100, 72), f"{UP}.weight"),
        ("gptq", f"{UP}.qweight", lambda x: x[1:], "qweight has shape"),
        ("gptq", f"{UP}.qweight", lambda x: x.float(), "qweight is float32"),
        ("gptq", f"{UP}.qzeros", lambda x: x[:, 1:], "qzeros has shape"),
        ("gptq", f"{UP}.scales", lambda x: x[0], "scales has shape"),
        ("gptq", f"{UP}.scales", with_first(torch.nan), f"{UP}.weight hold NaN"),
        ("gptq", f"{UP}.scales", lambda x: x.float() * 1e8, "too large for fp16"),
        ("gptq", f"{UP}.scales", lambda x: x.float() * 1e-5, "too small for fp16"),
        ("gptq", f"{UP}.g_idx", with_first(3), "g_idx is out of range"),
        ("gptq", f"{UP}.g_idx", with_first(-1), "g_idx is out of range"),
        ("gptq", f"{UP}.g_idx", with_first(1), "g_idx does not put 32 inputs"),
        ("gptq", f"{UP}.g_idx", lambda x: x[1:], "g_idx has shape"),
        ("desc_act", f"{UP}.g_idx", None, "missing the tensor.*g_idx"),
        ("awq", f"{UP}.qweight", lambda x: x.T, "qweight has shape"),
        ("awq", "model.layers.0.mlp.act.scales", lambda _: torch.ones(100), "scaled activations"),
        *(
            ("pack", f"{UP}.weight_{part}", None, f"missing the tensor {UP}.weight_{part}")
            for part in ("packed", "scale", "zero_point", "g_idx")
        ),
        ("pack", f"{UP}.weight_shape", lambda x: x + 1, "weight_shape is"),
        ("pack", f"{UP}.weight_global_scale", lambda _: torch.ones(1), "weight_global_scale"),
        ("w8a8", f"{UP}.weight_scale", None, "missing the tensor.*weight_scale"),
        ("w8a8", f"{UP}.input_scale", None, "missing the tensor.*input_scale"),
        ("w8a8", f"{UP}.input_scale", with_first(0), "input_scale is 0"),
        ("w8a8", f"{UP}.weight", lambda x: x.half(), "weight is float16"),
        ("fp8", f"{UP}.weight", with_first(torch.nan), "weight holds NaN"),
        ("fp8", f"{UP}.weight", lambda x: x.float().to(torch.float8_e5m2), "float8_e5m2"),
        ("fp8", f"{UP}.weight_scale_inv", None, "missing the tensor.*weight_scale_inv"),
        ("fp8", f"{UP}.weight_scale_inv", with_first(torch.inf), "NaN or infinite"),
        ("experts", f"{EXPERT}.", None, r"experts\.3\.w3.*missing"),
        ("experts", f"{EXPERT}.qweight", lambda x: x[:, 8:], r"experts\.3\.w3\.weight has 92 outputs"),
    ],
)
def test_damaged_tensors(folder, key, change, cause):
    def damage(tensors):
        if change:
            tensors[key] = change(tensors.get(key))
        else:
            for name in [name for name in tensors if name == key or (key.endswith(".") and name.startswith(key))]:
                del tensors[name]

    edit_tensors(folder, damage)
    assert_refused(folder, cause)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("gptq", {"num_hidden_layers": 3}, "missing the tensor model.layers.2"),
        ("gptq", {"num_hidden_layers": 1}, "model.layers.1.*no place"),
        ("gptq", {"intermediate_size": 128}, "has shape"),
        ("experts", {"num_local_experts": 4}, r"experts\.4.*no place"),
    ],
)
def test_a_config_of_another_model(folder, changes, cause):
    edit_config(folder, lambda config: config.update(changes))
    assert_refused(folder, cause)


@pytest.mark.parametrize("kind", ["gptq"])
def test_a_truncated_file(folder):
    (path := folder / "model.safetensors").write_bytes(path.read_bytes()[:-9])
    assert_refused(folder, "truncated")


@pytest.mark.parametrize("kind", ["gptq"])
def test_tiny_scales_in_a_dead_row_do_no_harm(folder):
    edit_tensors(
        folder, lambda tensors: tensors.update({f"{UP}.scales": with_first(1e-12)(tensors[f"{UP}.scales"].float())})
    )
    AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True)


@pytest.mark.parametrize(
    ("name", "key", "change", "cause"),
    [
        ("auto_round-gpt_oss", "mlp.experts.1.up_proj.bias", None, r"1\.up_proj\.bias is missing"),
        ("auto_round-gpt_oss", "mlp.experts.1.up_proj.bias", lambda x: x[1:], r"shape \(31,\).*shape \(32,\)"),
        ("auto_round-gpt_oss", "mlp.experts.down_proj_bias", lambda x: torch.zeros(3, 64), "down_proj_bias twice"),
        ("llmcompressor-float_experts", "experts.2.down_proj.weight", None, r"2\.down_proj is missing"),
        ("llmcompressor-float_experts", "experts.2.down_proj.weight", torch.Tensor.int, "int32 .* no scales"),
        ("llmcompressor-float_experts", "experts.2.down_proj.weight", lambda x: x / 0, "damaged.*NaN"),
    ],
)
def test_damaged_floats_of_single_experts(tmp_path, name, key, change, cause):
    folder, key = shutil.copytree(FIXTURES / name, tmp_path / name), f"model.layers.0.{key}"
    edit_tensors(folder, lambda held: held.update({key: change(held.get(key))}) if change else held.pop(key))
    assert_refused(folder, cause)


def test_experts_that_have_no_packed_form(tmp_path):
    config = transformers.Llama4TextConfig(**tiny.TEXT, head_dim=16, num_local_experts=2, intermediate_size_mlp=32)
    write(folder := tmp_path / "llama4", transformers.Llama4ForCausalLM(config), Gptq())
    expert = {f"model.layers.0.feed_forward.experts.0.up_proj.{k}": v for k, v in Gptq()((100, 72))[0].items()}
    edit_tensors(folder, lambda tensors: tensors.update(expert))
    assert_refused(folder, "each expert of a Llama4TextExperts")


@pytest.mark.parametrize("kind", ["fp8"])
def test_modelopt_keeps_its_settings_apart(folder):
    edit_config(folder, lambda config: config.pop("quantization_config"))
    edit_tensors(folder, lambda tensors: tensors.update({f"{UP}.weight_scale": torch.ones(())}))
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    assert_refused(folder, "quantized with modelopt")


@pytest.mark.parametrize("kind", ["gptq"])
def test_a_pickle_under_autogptqs_name(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "gptq_model-4bit-32g.bin")
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "Rename it to pytorch_model.bin")


@pytest.mark.parametrize("kind", ["gptq"])
def test_an_adapter_of_a_quantized_base_names_the_way(folder, tmp_path):
    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True), lora).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    assert_refused(tmp_path / "adapter", "is an adapter for .* load_adapter")
    model = AutoModelForCausalLM.from_pretrained(folder, load_in_low_bit="auto")
    model.load_adapter(tmp_path / "adapter")
    with torch.no_grad():
        assert torch.equal(tiny.result(model, tiny.text()), tiny.result(adapted, tiny.text()))
