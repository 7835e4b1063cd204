"""Saving, loading, and what a damaged folder does."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import assert_fused, assert_same_state, result, snapshot
from torch import nn

import ipex_lowbit
from ipex_lowbit import AutoModelForCausalLM, CheckpointError, explain, load_low_bit, low_memory_init, optimize_model
from ipex_lowbit.backends.torch import extension
from ipex_lowbit.formats import FORMATS

HERE = Path(__file__).parent


def mixed(family="llama"):
    """Every format, a skipped module, a tie, smoothing and static scales."""
    linears = [name for name, each in tiny.build(family).named_modules() if isinstance(each, nn.Linear)]
    options = {"overrides": dict(zip(linears[1:], FORMATS, strict=False)), "modules_to_not_convert": linears[:1]}
    return optimize_model(
        tiny.build(family),
        "w8a8",
        **options,
        kv_cache="sym_int8",
        calibration=[tiny.text()],
        static_activations=["down"],
    )


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.fixture
def folder(tmp_path):
    optimize_model(tiny.build("llama")).save_low_bit(tmp_path)
    return tmp_path


def remote_model(source):
    shutil.copytree(HERE / "remote_intern_vit", source)
    tiny.build("intern-vit").save_pretrained(source)
    classes = {
        "AutoConfig": "modeling_intern_vit.InternVisionConfig",
        "AutoModel": "modeling_intern_vit.InternVisionModel",
    }
    edit_json(source / "config.json", lambda config: config.update(auto_map=classes))
    model = ipex_lowbit.AutoModel.from_pretrained(source, load_in_4bit=True, trust_remote_code=True)
    shutil.rmtree(source)
    return model


def test_round_trip_in_a_new_process(tmp_path):
    extension.functional()  # Where it is installed, importing it changes the last bit of torch's own norms.
    cases = {
        "llama": ("AutoModelForCausalLM", mixed()),
        "gemma3": ("AutoModelForCausalLM", optimize_model(tiny.build("gemma3"), "nf4").bfloat16()),
        "mllama": ("AutoModelForImageTextToText", optimize_model(tiny.build("mllama"))),
        "internvl-chat": ("AutoModelForImageTextToText", optimize_model(tiny.build("internvl-chat"))),
        "siglip": ("AutoModel", optimize_model(tiny.build("siglip"), "w8a8")),
        "intern-vit": ("AutoModel", remote_model(tmp_path / "source")),
    }
    cases["llama"][1].generation_config.repetition_penalty = 1.25
    for family, (_, model) in cases.items():
        model.save_pretrained(tmp_path / family, max_shard_size="40KB")
    expected = {
        family: (kind, model.state_dict(), result(model, tiny.inputs(family)))
        for family, (kind, model) in cases.items()
    }
    torch.save(expected, tmp_path / "expected.pt")
    script = """
import sys, tiny, torch, transformers, ipex_lowbit
ipex_lowbit.backends.torch.extension.functional()
for family, (kind, state, output) in torch.load(sys.argv[1] + "/expected.pt").items():
    folder, remote = f"{sys.argv[1]}/{family}", {"trust_remote_code": True} if family == "intern-vit" else {}
    for load in (getattr(ipex_lowbit, kind).load_low_bit, getattr(transformers, kind).from_pretrained):
        model = load(folder, **remote)
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
        assert torch.equal(tiny.result(model, tiny.inputs(family)), output), family
        tiny.assert_fused(model)
        if family == "llama":
            assert model.lm_head.weight is model.model.embed_tokens.weight
            assert model.generation_config.repetition_penalty == 1.25
"""
    subprocess.run(
        [sys.executable, "-c", script, tmp_path],
        check=True,
        cwd=HERE,
        env=os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")},
    )
    assert {path.suffix for path in (tmp_path / "llama").iterdir()} == {".json", ".safetensors"}
    assert len(list((tmp_path / "llama").glob("*.safetensors"))) > 1


def test_the_version_1_fixture_opens(backend):
    """Never regenerate it: it stands for the checkpoints that users hold."""
    fixture = HERE / "fixtures" / "format_1"
    model, expected = (
        AutoModelForCausalLM.load_low_bit(fixture),
        load_file(HERE / "fixtures" / "format_1_expected.safetensors"),
    )
    assert set(explain(model).formats.values()) == set(FORMATS) and explain(model).kv_cache == "sym_int8"
    assert tiny.error(ipex_lowbit.dequantize(model)(expected["ids"]).logits, expected["logits"]) < 1e-5
    assert tiny.error(model(expected["ids"]).logits, expected["logits"]) < 0.05
    assert_fused(model, backend)


def test_low_memory_init(tmp_path):
    model = mixed()
    model.save_low_bit(tmp_path, max_shard_size="40KB")
    with low_memory_init():
        empty = AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    assert all(each.is_meta for each in empty.parameters()) and load_low_bit(empty, tmp_path) is empty
    assert_same_state(empty, snapshot(model))
    assert empty.lm_head.weight is empty.model.embed_tokens.weight and torch.equal(
        result(empty, tiny.text()), result(model, tiny.text())
    )
    assert_fused(empty)


def test_from_pretrained_under_low_memory_init(folder):
    with low_memory_init():
        empty = AutoModelForCausalLM.from_pretrained(folder)
    assert torch.equal(
        result(load_low_bit(empty, folder), tiny.text()), result(AutoModelForCausalLM.load_low_bit(folder), tiny.text())
    )


def test_a_model_that_was_cast_first_and_edited_later(tmp_path):
    model = optimize_model(tiny.build("llama-biased").bfloat16())
    model.lm_head = nn.Linear(72, tiny.VOCABULARY, False).bfloat16().requires_grad_(False)
    model.save_low_bit(tmp_path)
    assert torch.equal(result(AutoModelForCausalLM.load_low_bit(tmp_path), tiny.text()), result(model, tiny.text()))


def test_a_bare_module(tmp_path):
    def build(width=40):
        model = nn.Sequential(nn.Embedding(30, 40), nn.Linear(40, width), nn.BatchNorm1d(width), nn.Linear(40, 30))
        model[3].weight = model[0].weight
        return model.eval()

    model = optimize_model(build(), "asym_int4")
    model.save_low_bit(tmp_path)
    with low_memory_init():
        empty, other = build(), build(41)
    assert (
        torch.equal(load_low_bit(empty, tmp_path)(torch.arange(30)), model(torch.arange(30)))
        and empty[3].weight is empty[0].weight
    )
    with pytest.raises(CheckpointError, match=r"1\.weight has shape"):
        load_low_bit(other, tmp_path)
    assert not explain(other).formats


def test_options_at_load(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, load_in_4bit=True, kv_cache="fp8", dtype=torch.float16)
    assert model(**tiny.text()).cache.layers[0].codec.name == "fp8_e4m3" and model.dtype == torch.float16
    assert_fused(ipex_lowbit.AutoModel.load_low_bit(folder))
    assert explain(AutoModelForCausalLM.load_low_bit(folder, optimize_model=False)).fused_blocks == 0
    for options in ({"load_in_low_bit": "sym_int8"}, {"quantization_config": ipex_lowbit.LowBitConfig("nf4")}):
        with pytest.raises(ValueError, match="load_in_low_bit='sym_int4', which conflicts"):
            AutoModelForCausalLM.from_pretrained(folder, **options)


def test_saving_over_the_folder_it_came_from(folder):
    model = AutoModelForCausalLM.load_low_bit(folder)
    (folder / "notes.txt").write_text("mine")
    for size in ("30KB", "1GB"):
        model.save_low_bit(folder, max_shard_size=size)
        assert_same_state(AutoModelForCausalLM.load_low_bit(folder), snapshot(model))
    assert sorted(path.name for path in folder.iterdir()) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "notes.txt",
    ]
    os.truncate(folder / "model.safetensors", 0)
    assert result(model, tiny.text()).isfinite().all()


@pytest.mark.parametrize("killed", [False, True])
def test_a_save_cut_short_at_any_step_leaves_a_whole_checkpoint(folder, monkeypatch, killed):
    old, new = AutoModelForCausalLM.load_low_bit(folder), optimize_model(tiny.build("llama"), "sym_int8")
    replace, outcomes = os.replace, []

    def failing(source, target):
        nonlocal left
        left -= 1
        if left == -1 or (killed and left < 0):  # A killed process does no cleaning up.
            raise KeyboardInterrupt
        replace(source, target)

    for step in range(99):
        left = step
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", failing)
            try:
                new.save_low_bit(folder, max_shard_size="60KB")
                break
            except KeyboardInterrupt:
                pass
        loaded = AutoModelForCausalLM.load_low_bit(folder)
        outcomes.append(loaded.low_bit_config.low_bit)
        assert_same_state(loaded, snapshot(old if outcomes[-1] == "sym_int4" else new))
        old.save_low_bit(folder)
    assert len(outcomes) > 5 and set(outcomes[:-1]) == {"sym_int4"}
    assert_same_state(AutoModelForCausalLM.load_low_bit(folder), snapshot(new))


def test_a_full_disk_leaves_the_earlier_checkpoint(folder, monkeypatch):
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(
        "transformers.modeling_utils.safe_save_file", lambda *args, **kwargs: Path("/dev/full").write_text("x")
    )
    with pytest.raises(OSError):
        optimize_model(tiny.build("llama"), "nf4").save_pretrained(folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def tensors(change):
    def damage(folder):
        content = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
        change(content)
        save_file(content, folder / "model.safetensors", {"format": "pt"})

    return damage


def options(**changes):
    return lambda folder: edit_json(
        folder / "config.json", lambda config: config["quantization_config"].update(changes)
    )


UP, NORM = "model.layers.1.mlp.up_proj.weight", "model.norm.weight"
DAMAGE = {
    "truncated": (
        lambda folder: os.truncate(folder / "model.safetensors", 30_000),
        "model.safetensors is missing, truncated",
    ),
    "huge header": (
        lambda folder: (folder / "model.safetensors").write_bytes(b"\xff" * 7 + b"\0{}"),
        "model.safetensors",
    ),
    "missing packed": (tensors(lambda each: each.pop(UP)), f"missing the tensor {UP}"),
    "missing float": (tensors(lambda each: each.pop(NORM)), f"missing the tensor {NORM}"),
    "missing tied": (tensors(lambda each: each.pop("model.embed_tokens.weight")), "missing the tensor.*embed_tokens"),
    "short packed": (tensors(lambda each: each.update({UP: each[UP][:50]})), f"{UP} has shape"),
    "short float": (tensors(lambda each: each.update({NORM: each[NORM][:50]})), f"{NORM} has shape"),
    "floats for bytes": (tensors(lambda each: each.update({UP: each[UP].float()})), f"{UP} should be packed bytes"),
    "huge claim": (
        lambda folder: edit_json(folder / "config.json", lambda config: config.update(intermediate_size=2**40)),
        "has shape",
    ),
    "newer": (options(format_version=2, novelty=1), "format version 2"),
    "unknown format": (options(modules={"int3": ["lm_head"]}), "'int3'"),
    "malformed": (options(modules=[1]), "malformed"),
    "ipex-llm": (
        lambda folder: edit_json(
            folder / "config.json", lambda config: config.update(bigdl_transformers_low_bit="nf4")
        ),
        "ipex-llm.*original.*'nf4'",
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named(folder, kind):
    damage, message = DAMAGE[kind]
    damage(folder)
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    for load in (
        AutoModelForCausalLM.load_low_bit,
        transformers.AutoModelForCausalLM.from_pretrained,
        lambda path: load_low_bit(empty, path),
    ):
        with pytest.raises(ValueError, match=message):
            load(folder)


def test_pickles_and_float_folders_are_refused(folder, tmp_path_factory):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="pickle"):
        AutoModelForCausalLM.load_low_bit(folder)
    tiny.build("llama").save_pretrained(plain := tmp_path_factory.mktemp("plain"))
    with pytest.raises(CheckpointError, match="not a low-bit checkpoint"):
        AutoModelForCausalLM.load_low_bit(plain)
