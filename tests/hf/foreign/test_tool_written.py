"""Folders that the tools themselves wrote give the logits of the weights that those tools dequantize."""

import pytest
import tiny
import torch
from foreign_files import FIXTURES
from safetensors.torch import load_file

from ipex_lowbit import AutoModelForCausalLM, CheckpointError, dequantize, explain

# Logits differ only where a minimum or a scale is rounded to fp16, or where the tool dequantizes in 16 bits.
EXACT, FP16 = 1e-5, 2e-3
FOLDERS = {
    "auto_round-gptq": ("sym_int4", EXACT),
    "auto_round-awq": ("asym_int4", FP16),
    "auto_round-mixed": ("sym_int4", EXACT),
    "auto_round-2bit": ("sym_int4", EXACT),
    "auto_round-3bit": ("sym_int4", EXACT),
    "auto_round-mixtral": ("sym_int4", EXACT),
    "auto_round-qwen3_moe": ("asym_int4", FP16),
    "auto_round-gpt_oss": ("sym_int4", EXACT),
    "auto_round-fp8": ("fp8_e4m3", FP16),
    "gptqmodel-desc_act": ("asym_int4", FP16),
    "gptqmodel-v2": ("asym_int4", FP16),
    "gptqmodel-3bit": ("sym_int4", FP16),
    "autoawq": ("asym_int4", FP16),
    "llmcompressor-w4a16": ("asym_int4", FP16),
    "llmcompressor-actorder": ("sym_int4", FP16),
    "llmcompressor-float_experts": ("sym_int4", FP16),
    "llmcompressor-w8a8": ("w8a8", EXACT),
    "llmcompressor-w8a8_static": ("w8a8", EXACT),
    "llmcompressor-fp8_tensor": ("fp8_e4m3", EXACT),
    "llmcompressor-fp8_channel": ("fp8_e4m3", EXACT),
    "llmcompressor-mxfp4": ("mxfp4", EXACT),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_the_tools_own_logits(name):
    (format, bound), expected = FOLDERS[name], load_file(FIXTURES / name / "expected.safetensors")
    model = AutoModelForCausalLM.from_pretrained(FIXTURES / name, load_in_low_bit="auto")
    assert model.config.quantization_config.low_bit == format
    assert tiny.error(dequantize(model)(expected["input_ids"]).logits, expected["logits"]) < bound
    # The kernels round activations to int8. The static steps are the tool's, and coarser than a step per token.
    assert tiny.error(model(expected["input_ids"]).logits, expected["logits"]) < (0.1 if "static" in name else 0.03)
    tiny.assert_fused(model)


def test_each_module_keeps_its_bits():
    report = explain(AutoModelForCausalLM.from_pretrained(FIXTURES / "auto_round-mixed", load_in_4bit=True))
    assert report.formats["model.layers.0.mlp.down_proj"] == "sym_int8"
    assert report.formats["model.layers.0.mlp.up_proj"] == "sym_int4"
    assert report.formats.get("model.layers.0.self_attn.o_proj") in (None, "fp16")


def test_static_steps_are_the_tools():
    model = AutoModelForCausalLM.from_pretrained(folder := FIXTURES / "llmcompressor-w8a8_static", load_in_8bit=True)
    steps = {key: each for key, each in load_file(folder / "model.safetensors").items() if key.endswith("input_scale")}
    assert len(steps) == 7
    for key, step in steps.items():
        assert torch.equal(model.get_submodule(key.rpartition(".")[0]).static_scale, step.float())


def test_experts_that_the_tool_left_alone_keep_their_values(tmp_path):
    folder, name = FIXTURES / "llmcompressor-float_experts", "model.layers.0.experts.down_proj"
    held = load_file(folder / "model.safetensors")
    expected = torch.stack([held[f"model.layers.0.experts.{number}.down_proj.weight"] for number in range(3)])
    for options, format in (({}, "bf16"), ({"modules_to_not_convert": ["experts"]}, None)):
        AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True, **options).save_low_bit(tmp_path)
        model = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True)
        assert explain(model).formats.get(name) == format
        assert torch.equal(dequantize(model).get_parameter(name), expected.float())


def test_load_in_4bit_opens_what_it_made(tmp_path):
    AutoModelForCausalLM.from_pretrained(FIXTURES / "autoawq", load_in_4bit=True).save_low_bit(tmp_path)
    assert AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True).low_bit_config.low_bit == "asym_int4"
    with pytest.raises(CheckpointError, match="conflicts"):
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_8bit=True)
