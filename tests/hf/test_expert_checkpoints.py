"""Packed experts in state dicts and checkpoints, and loading them from float files."""

import json
import shutil
from pathlib import Path

import mixtures
import pytest
import torch
import transformers as tf
from mixtures import IDS, logits, worst
from safetensors.torch import load_file, save_file

from ipex_lowbit import (
    AutoModelForCausalLM,
    CheckpointError,
    dequantize,
    explain,
    load_low_bit,
    low_memory_init,
    optimize_model,
)
from ipex_lowbit.formats import FORMATS
from ipex_lowbit.hf.mapped import MappedFiles
from ipex_lowbit.nn.weight import PackedWeight

FIXTURES = Path(__file__).parents[1] / "fixtures"
DOWN = "model.layers.0.mlp.experts.down_proj"


def into_empty_model(folder):
    with low_memory_init():
        model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.from_pretrained(folder))
    return load_low_bit(model, folder)


LOADERS = [AutoModelForCausalLM.load_low_bit, tf.AutoModelForCausalLM.from_pretrained, into_empty_model]


def assert_same(actual, expected):
    assert explain(actual).formats == explain(expected).formats and torch.equal(logits(actual), logits(expected))


def saved_version(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["format_version"]


@pytest.mark.parametrize("family", mixtures.FAMILIES)
def test_floats_load_packed_and_reload_bit_for_bit(family, tmp_path):
    mixtures.build(family).save_pretrained(tmp_path / "floats")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "floats", load_in_4bit=True, optimize_model=False)
    assert_same(model, mixtures.packed(family))
    assert any(name.endswith("experts.gate_up_proj") for name in explain(model).formats)
    model.save_pretrained(tmp_path / "packed", max_shard_size="30KB")
    assert saved_version(tmp_path / "packed") == 2
    for load in LOADERS:
        assert_same(load(tmp_path / "packed"), model)


def test_separate_experts_are_released_as_they_are_stacked(tmp_path, monkeypatch):
    mixtures.build("mixtral").bfloat16().save_pretrained(tmp_path)
    assert "model.layers.0.block_sparse_moe.experts.4.w2.weight" in load_file(tmp_path / "model.safetensors")
    mapped, release = [], MappedFiles.release

    def noted(files, tensor):
        if files.holds(tensor):
            mapped.append(tuple(tensor.shape))
        release(files, tensor)

    monkeypatch.setattr(MappedFiles, "release", noted)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True, optimize_model=False)
    assert model.get_parameter(DOWN).dtype == torch.float32
    assert mapped.count((40, 20)) == 2 * 5 or not Path("/proc/self/maps").exists()


def test_tied_experts_are_stored_once(tmp_path):
    def build():
        model = mixtures.build("mixtral")
        model.model.layers[1].mlp.experts.down_proj = model.get_parameter(DOWN)
        return torch.nn.Sequential(model)

    model = optimize_model(build(), optimize_llm=False)
    model.save_low_bit(tmp_path)
    loaded = load_low_bit(build(), tmp_path)[0]
    assert sum(key.endswith("down_proj") for key in load_file(tmp_path / "model.safetensors")) == 1
    assert loaded.model.layers[1].mlp.experts.down_proj is loaded.get_parameter(DOWN)
    assert_same(loaded, model[0])


def test_a_base_model_loads_from_a_whole_one(tmp_path):
    model = mixtures.packed("gpt_oss")
    model.save_low_bit(tmp_path)
    base = tf.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(base(IDS).last_hidden_state, model.model(IDS).last_hidden_state)


def test_without_packed_experts_a_checkpoint_is_version_1(tmp_path):
    model = mixtures.packed("mixtral", modules_to_not_convert=["experts"])
    model.save_low_bit(tmp_path)
    assert saved_version(tmp_path) == 1
    assert_same(AutoModelForCausalLM.load_low_bit(tmp_path), model)


@pytest.mark.parametrize("load", LOADERS)
@pytest.mark.parametrize("name", ["format_1_experts", "format_2"])
def test_the_fixtures_open(name, load):
    """Never regenerate them: they stand for the checkpoints that users hold."""
    model, expected = load(FIXTURES / name), load_file(FIXTURES / f"{name}_expected.safetensors")
    formats = explain(model).formats
    if name == "format_2":
        assert {formats[key] for key in formats if "experts" in key} == {"sym_int4", "sym_int8", "nf4"}
    else:
        assert DOWN not in formats and formats["model.layers.0.mlp.gate.wg"] == "sym_int4"
    assert worst(dequantize(model)(expected["ids"]).logits, expected["logits"]) < 1e-5


@pytest.mark.parametrize("load", LOADERS)
def test_the_version_3_fixture_opens(load, backend, tmp_path):
    """Never regenerate it. It has each format of that version, rotated experts, and a linear with another order."""
    model, expected = load(FIXTURES / "format_3"), load_file(FIXTURES / "format_3_expected.safetensors")
    assert set(explain(model).formats.values()) >= {name for name, each in FORMATS.items() if each.version == 3}
    assert "input_order" in model.model.layers[1].self_attn.o_proj.scales
    assert worst(dequantize(model)(expected["ids"]).logits, expected["logits"]) < 1e-5
    assert worst(model(expected["ids"]).logits, expected["logits"]) < 0.04
    assert explain(model).fused_blocks == 2 and not explain(model).fallback_calls
    model.save_low_bit(tmp_path)
    assert saved_version(tmp_path) == 3
    assert_same(load(tmp_path), model)


ORDER, SCALE = "model.layers.1.self_attn.o_proj.input_order", f"{DOWN}_input_scale"
VERSION_3_DAMAGE = {
    "a repeated input": (lambda tensors, config: tensors[ORDER][:2].fill_(0), "each number below 40 once"),
    "an input too far": (lambda tensors, config: tensors[ORDER][:1].fill_(2**30), "each number below 40 once"),
    "no order": (lambda tensors, config: tensors.pop(ORDER), f"missing the tensor {ORDER}"),
    "an unlisted order": (lambda tensors, config: config["quantization_config"].pop("ordered"), ORDER),
    "no scale": (lambda tensors, config: tensors.pop(SCALE), f"missing the tensor {SCALE}"),
    "one scale for all": (lambda tensors, config: tensors.update({SCALE: tensors[SCALE][0]}), f"{SCALE} has shape"),
}


def test_a_version_1_model_can_have_its_experts_packed(tmp_path):
    model = AutoModelForCausalLM.load_low_bit(FIXTURES / "format_1_experts")
    optimize_model(model, optimize_llm=False).save_low_bit(tmp_path)
    assert explain(model).formats[DOWN] == "sym_int4" and saved_version(tmp_path) == 2
    assert_same(AutoModelForCausalLM.load_low_bit(tmp_path), model)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_state_dicts(family, tmp_path):
    source = mixtures.packed(family)
    state = source.state_dict()
    assert state[DOWN].dtype == torch.uint8 and torch.equal(state[DOWN].float(), source.get_parameter(DOWN))
    save_file(state, tmp_path / "state.safetensors")
    for given in (state, load_file(tmp_path / "state.safetensors")):
        model = optimize_model(mixtures.stir(mixtures.build(family)), optimize_llm=False)
        weight, before = model.get_parameter(DOWN), PackedWeight.replacements[0]
        model.load_state_dict(given)
        assert model.get_parameter(DOWN) is weight and PackedWeight.replacements[0] > before
        assert_same(model, source)
        with pytest.raises(RuntimeError, match=f"Cannot load {DOWN}: it is in the format sym_int4"):
            mixtures.packed(family, overrides={"experts": "nf4"}).load_state_dict(given)
    with pytest.raises(RuntimeError, match=f'Missing key.*"{DOWN}"'):
        model.load_state_dict({key: value for key, value in state.items() if key != DOWN})


def relist(config):
    config["quantization_config"]["modules"]["w8a8"] = [DOWN]
    config["quantization_config"]["modules"]["sym_int8"].remove(DOWN)


DAMAGE = {
    "missing": (lambda tensors, config: tensors.pop(DOWN), f"missing the tensor {DOWN}"),
    "short": (lambda tensors, config: tensors.update({DOWN: tensors[DOWN][:-48]}), f"{DOWN} has shape"),
    "cast": (lambda tensors, config: tensors.update({DOWN: tensors[DOWN].half()}), "should be packed bytes"),
    "more experts": (lambda tensors, config: config.update(num_local_experts=6), "has shape"),
    "unlisted": (lambda tensors, config: config["quantization_config"]["modules"].pop("nf4"), "has shape"),
    "w8a8": (lambda tensors, config: relist(config), "is w8a8, which a GptOssExperts cannot be"),
}


@pytest.mark.parametrize("load", [AutoModelForCausalLM.load_low_bit, into_empty_model])
@pytest.mark.parametrize("kind", DAMAGE | VERSION_3_DAMAGE)
def test_damaged_checkpoints(kind, load, tmp_path):
    (damage, cause), fixture = (
        (DAMAGE | VERSION_3_DAMAGE)[kind],
        FIXTURES / ("format_2" if kind in DAMAGE else "format_3"),
    )
    folder = shutil.copytree(fixture, tmp_path / "copy")
    tensors = {key: value.clone() for key, value in load_file(fixture / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    damage(tensors, config)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=cause):
        load(folder)


@pytest.mark.parametrize("lost", [["w2"], ["w1"], ["w1", "w2", "w3"]])
def test_a_float_checkpoint_that_lacks_an_expert_is_refused(lost, tmp_path):
    mixtures.build("mixtral").save_pretrained(tmp_path)
    tensors = {key: value.clone() for key, value in load_file(tmp_path / "model.safetensors").items()}
    for name in lost:
        del tensors[f"model.layers.1.block_sparse_moe.experts.3.{name}.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(CheckpointError, match=r"missing the tensor model\.layers\.1\.block_sparse_moe\.experts\.3\.w"):
        AutoModelForCausalLM.from_pretrained(tmp_path, load_in_4bit=True)
