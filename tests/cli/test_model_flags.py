"""`--dtype` and `--adapter`, and the format that each command defaults to."""

import json
import shutil
import sys

import peft
import pytest
import tiny
import torch
from foreign_files import Gptq, write
from gguf_files import small_model, write_gguf
from speech_models import whisper

from ipex_lowbit import AutoModelForCausalLM, dequantize, explain
from ipex_lowbit.cli.loading import load
from ipex_lowbit.cli.parser import parse


def loaded(*arguments):
    return load(parse(list(map(str, arguments))))[0]


def save_adapter(stock, folder, targets=("q_proj", "down_proj")):
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=list(targets), init_lora_weights=False)
    peft.get_peft_model(stock, config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return save_adapter(tiny.build("llama-biased"), tmp_path_factory.mktemp("adapter"))


@pytest.fixture(params=["float", "low-bit", "gptq", "gguf"])
def source(request, llama_folder, tmp_path, run):
    if request.param == "gguf":
        return write_gguf(tmp_path, small_model())
    if request.param == "low-bit":
        run("convert", llama_folder, tmp_path)
    if request.param == "gptq":
        write(tmp_path, tiny.build("llama-biased").half(), Gptq(sym=False))
        tiny.tokenizer().save_pretrained(tmp_path)
    return llama_folder if request.param == "float" else tmp_path


def test_both_flags_on_every_kind_of_model(source, tmp_path_factory):
    base, given = loaded("chat", source), {"input_ids": torch.arange(5, 25)[None]}
    adapter = save_adapter(dequantize(base), tmp_path_factory.mktemp("adapter"))
    expected = tiny.result(peft.PeftModel.from_pretrained(dequantize(base), adapter), given)
    assert tiny.error(tiny.result(base, given), expected) > 0.2
    for dtype in ("float32", "bfloat16", "float16"):
        model = loaded("chat", source, "--adapter", adapter, "--dtype", dtype)
        assert type(model) is type(base) and model(**given).logits.dtype == model.dtype == getattr(torch, dtype)
        assert tiny.error(tiny.result(model, given), expected) < 0.04
        tiny.greedy(model, given, 2)
        assert explain(model).decode_loop == "engine"
        tiny.assert_fused(model)


def test_convert_saves_the_dtype_and_refuses_an_adapter(run, llama_folder, adapter, tmp_path):
    assert "cannot hold an adapter" in run("convert", llama_folder, tmp_path, "--adapter", adapter, status=1).err
    assert not list(tmp_path.iterdir())
    run("convert", llama_folder, tmp_path, "--dtype", "bfloat16")
    assert AutoModelForCausalLM.load_low_bit(tmp_path).dtype == loaded("chat", tmp_path).dtype == torch.bfloat16


def test_eval_gives_both_models_the_adapter(run, llama_folder, adapter, tmp_path):
    (tmp_path / "text").write_text("The harbour lies at the mouth of a river.")
    plain, adapted, narrow = (
        json.loads(run("eval", llama_folder, "--text", tmp_path / "text", "--low-bit", "fp16", "--json", *flags).out)[0]
        for flags in ((), ("--adapter", adapter), ("--dtype", "bfloat16"))
    )
    assert abs(adapted["kl"]) < 1e-5 < narrow["kl"] and adapted["perplexity"] != pytest.approx(
        plain["perplexity"], 0.01
    )


def test_bench_measures_a_gguf_file_alone_with_both_flags(run, tmp_path):
    path, adapter = write_gguf(tmp_path, small_model()), save_adapter(small_model(), tmp_path / "adapter")
    flags = (path, "--dtype", "bfloat16", "--adapter", adapter)
    (row,) = json.loads(run("bench", *flags, "--prompt-tokens", 8, "--new-tokens", 2, "--rounds", 1, "--json").out)
    assert row["backend"].startswith("cpu-") and row["decode_tokens_per_s"] > 0 and "decode_ratio" not in row
    sizes = [explain(loaded("chat", *flags[:count])).weight_bytes / 1e6 for count in (1, 3, 5)]
    assert row["weights_mb"] == sizes[2] and len(set(sizes)) == 3


@pytest.mark.parametrize(
    ("changes", "targets", "message"),
    [
        ({"intermediate_size": 64}, ["down_proj"], "is [4, 64], not [4, 100] (and 1 more)"),
        ({"num_hidden_layers": 3}, ["q_proj"], "no place for model.layers.2"),
        ({"num_hidden_layers": 1}, ["q_proj"], "it lacks model.layers.1"),
        (None, ["fc1"], "fc1"),
    ],
)
def test_an_adapter_that_does_not_fit(run, llama_folder, tmp_path, changes, targets, message):
    save_adapter(tiny.build("llama-biased", **changes) if changes else tiny.build("phi"), tmp_path, targets)
    line = run("generate", llama_folder, "-p", "hi", "--adapter", tmp_path, status=1).err.splitlines()[-1]
    assert "does not fit this model" in line and message in line


def test_an_adapter_that_cannot_be_used(run, llama_folder, adapter, tmp_path, monkeypatch):
    def error(name):
        return run("generate", llama_folder, "-p", "hi", "--adapter", name, status=1).err.splitlines()[-1]

    assert "no such adapter" in error(tmp_path / "absent") and "holds no adapter" in error(tmp_path)
    shutil.copy(adapter / "adapter_config.json", tmp_path)
    assert "cannot read the adapter" in error(tmp_path)
    (tmp_path / "adapter_model.safetensors").write_bytes((adapter / "adapter_model.safetensors").read_bytes()[:-9])
    assert "cannot read the adapter" in error(tmp_path)
    peft.PromptTuningConfig(num_virtual_tokens=2).save_pretrained(tmp_path)
    assert "not a LoRA" in error(tmp_path)
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "pip install peft" in error(adapter)


def test_speech_models_and_encoders_default_to_8_bits_in_the_new_commands(run, llama_folder, tmp_path):
    speech, bert, low = (tmp_path / name for name in ("speech", "bert", "low"))
    for folder, parts in ((speech, whisper()), (bert, (tiny.build("bert"), tiny.tokenizer()))):
        for part in parts:
            part.save_pretrained(folder)
    run("convert", bert, low)
    cases = {
        ("transcribe", speech, "file"): "sym_int8",
        ("serve", speech): "sym_int8",
        ("serve", bert): "sym_int8",
        ("serve", bert, "--low-bit", "nf4"): "nf4",
        ("serve", low): "sym_int4",
        ("serve", llama_folder): "sym_int4",
    }
    assert {command: loaded(*command).low_bit_config.low_bit for command in cases} == cases
