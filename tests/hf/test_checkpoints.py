"""Saving, loading, and what a damaged folder does."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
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
from ipex_lowbit.hf.mapped import MappedFiles

HERE = Path(__file__).parents[1]
FIRST_FORMATS = [name for name, format in FORMATS.items() if format.version == 1]


def mixed(family="llama"):
    """Every format of version 1, a skipped module, a tie, smoothing and static scales."""
    linears = [name for name, each in tiny.build(family).named_modules() if isinstance(each, nn.Linear)]
    options = {"overrides": dict(zip(linears[1:], FIRST_FORMATS, strict=False)), "modules_to_not_convert": linears[:1]}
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
    assert set(explain(model).formats.values()) == set(FIRST_FORMATS) and explain(model).kv_cache == "sym_int8"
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


@pytest.mark.parametrize("auto_class", [AutoModelForCausalLM, transformers.AutoModelForCausalLM])
def test_from_pretrained_under_low_memory_init(folder, auto_class):
    with low_memory_init():
        empty = auto_class.from_pretrained(folder, dtype="auto")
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
    expected = result(model, tiny.text())
    os.truncate(folder / "model.safetensors", 0)
    assert torch.equal(result(model, tiny.text()), expected)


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


@pytest.mark.skipif(sys.platform != "linux", reason="it writes to /dev/full")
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
    "surplus": (tensors(lambda each: each.update({f"{UP[:-6]}bias": torch.ones(100)})), "up_proj.bias, for which"),
    "fewer layers": (
        lambda folder: edit_json(folder / "config.json", lambda config: config.update(num_hidden_layers=1)),
        r"holds model\.layers\.1\.",
    ),
    "newer": (options(format_version=4, novelty=1), "format version 4"),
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


def test_saves_into_one_folder_take_turns(folder):
    models = [optimize_model(tiny.stir(tiny.build("llama")), name) for name in ("sym_int4", "nf4", "fp4")]
    expected = [result(model, tiny.text()) for model in models]
    for _ in range(4):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda model: model.save_low_bit(folder, max_shard_size="30KB"), [*models, models[0]]))
        loaded = result(AutoModelForCausalLM.load_low_bit(folder), tiny.text())
        assert any(torch.equal(loaded, each) for each in expected)
    assert not list(folder.glob(".*"))


def test_files_of_two_saves_are_not_mixed(folder, tmp_path_factory):
    optimize_model(tiny.build("llama"), "nf4").save_low_bit(other := tmp_path_factory.mktemp("other"))
    shutil.copy(other / "model.safetensors", folder)
    with pytest.raises(CheckpointError, match="from two saves"):
        AutoModelForCausalLM.load_low_bit(folder)


def test_a_save_during_a_load_is_noticed(folder, monkeypatch):
    other, copy_out = optimize_model(tiny.stir(tiny.build("llama"))), MappedFiles.copy_out

    def save_first(self, tensor):
        monkeypatch.setattr(MappedFiles, "copy_out", copy_out)
        other.save_low_bit(folder)
        return copy_out(self, tensor)

    monkeypatch.setattr(MappedFiles, "copy_out", save_first)
    with pytest.raises(CheckpointError, match="as they loaded"):
        AutoModelForCausalLM.load_low_bit(folder)


def test_tensors_that_the_caller_leaves_out_are_no_damage(folder):
    with pytest.warns(UserWarning, match=r"model\.layers\.1\..* is left out"):
        assert len(AutoModelForCausalLM.load_low_bit(folder, num_hidden_layers=1).model.layers) == 1
        assert len(load_low_bit(tiny.build("llama", num_hidden_layers=1), folder).model.layers) == 1
    tensors(lambda each: each.update({"model.value_head.weight": torch.ones(1, 72)}))(folder)
    with pytest.warns(UserWarning, match=r"value_head\.weight has no place"):
        assert_fused(AutoModelForCausalLM.load_low_bit(folder))


def test_a_tie_that_the_config_does_not_declare(tmp_path):
    model = optimize_model(tiny.build("llama-biased"))
    model.lm_head.weight = model.model.embed_tokens.weight
    model.save_low_bit(tmp_path)
    assert torch.equal(result(AutoModelForCausalLM.load_low_bit(tmp_path), tiny.text()), result(model, tiny.text()))


def test_a_model_with_no_float_parameter(tmp_path):
    model = optimize_model(tiny.stir(transformers.OlmoForCausalLM(transformers.OlmoConfig(**tiny.TEXT))).bfloat16())
    model.save_low_bit(tmp_path)
    loaded = AutoModelForCausalLM.load_low_bit(tmp_path)
    assert loaded.dtype == torch.bfloat16 and torch.equal(result(loaded, tiny.text()), result(model, tiny.text()))


class Careless(transformers.PreTrainedModel):
    """As older remote code is: it never calls `post_init`, and its initialiser writes to its children's weights."""

    config_class = transformers.LlamaConfig

    def __init__(self, config):
        super().__init__(config)
        self.first, self.second = nn.Linear(40, 40, False), nn.Linear(40, 8, False)
        self.register_buffer("gain", torch.ones(()), persistent=False)

    def _init_weights(self, module):
        if module is self:
            self.first.weight.data.normal_()
            self.second.weight.data[0] = 0
            self.second.weight.data = torch.ones(8, 40)
            self.gain.fill_(2)


def test_a_models_own_initialiser_leaves_loaded_weights_alone(tmp_path):
    weights = {"first.weight": torch.randn(40, 40).half(), "second.weight": torch.randn(8, 40).half()}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    transformers.LlamaConfig().save_pretrained(tmp_path)
    model = Careless.from_pretrained(tmp_path, quantization_config=ipex_lowbit.LowBitConfig("fp16"))
    model.save_low_bit(tmp_path / "packed")
    for each in (model, Careless.from_pretrained(tmp_path / "packed")):
        assert each.gain == 2 and len(explain(each).formats) == 2
        assert all(torch.equal(each.get_parameter(name), values) for name, values in weights.items())


def test_modules_that_a_model_keeps_in_float32(tmp_path):
    config = transformers.T5Config(vocab_size=101, d_model=64, d_ff=96, num_layers=1, num_heads=2, d_kv=32)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    model = ipex_lowbit.AutoModelForSeq2SeqLM.from_pretrained(tmp_path, load_in_4bit=True, dtype=torch.float16)
    model.save_low_bit(tmp_path)
    for each in (model, ipex_lowbit.AutoModelForSeq2SeqLM.load_low_bit(tmp_path)):
        mlp = each.encoder.block[0].layer[1].DenseReluDense
        assert (mlp.wi.weight.dtype, mlp.wo.weight.dtype, mlp.wo.format_name) == (
            torch.float16,
            torch.float32,
            "sym_int4",
        )


def test_packed_bytes_saved_as_int8_open(folder):
    expected = result(AutoModelForCausalLM.load_low_bit(folder), tiny.text())
    tensors(lambda each: each.update({UP: each[UP].view(torch.int8)}))(folder)
    assert torch.equal(result(AutoModelForCausalLM.load_low_bit(folder), tiny.text()), expected)
