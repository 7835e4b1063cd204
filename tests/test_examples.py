"""The examples, on real checkpoints where they are small and open, and otherwise on tiny saved models."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from PIL import Image
from ranks import free_port
from safetensors.torch import load_file
from skimage import data

from ipex_lowbit.cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
TEMPLATE = "{% for m in messages %}{% for part in m.content %}{{ part.text or 'IMAGE' }}{% endfor %}\n{% endfor %}"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        run.found = found = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        report = tiny.explain(found["model"])
        assert report.fused_blocks == report.total_blocks > 0 and not report.fallback_calls
        return capsys.readouterr().out

    return run


def on_two_ranks(name, *arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", EXAMPLES / name, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout


@pytest.fixture
def cat(tmp_path):
    Image.fromarray(data.chelsea()).save(tmp_path / "cat.png")
    return tmp_path / "cat.png"


def saved_mllama(folder):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|image|>"]})
    images = transformers.MllamaImageProcessorPil(size={"height": 14, "width": 14})
    transformers.MllamaProcessor(
        images, tokenizer, chat_template=TEMPLATE.replace("IMAGE", "<|image|>")
    ).save_pretrained(folder)
    tiny.build("mllama").save_pretrained(folder)
    return folder


@pytest.mark.hub
def test_chat(run):
    assert "Paris" in run("chat.py")


@pytest.mark.hub
def test_zero_shot(run, cat):
    assert run("zero_shot.py", cat).splitlines()[0].endswith("a cat")


@pytest.mark.hub
def test_smolvlm(run, cat):
    assert "cat" in run("image_question.py", cat).partition("backend")[0].lower()


def test_mllama(run, cat, tmp_path):
    assert "6 of 6" in run("image_question.py", cat, "--model", saved_mllama(tmp_path), "--low-bit", "sym_int8")


def test_mllama_from_the_command_line(cat, tmp_path, monkeypatch, capsys):
    lines = iter(["What is this?", "And now?", f"/image {cat}", "And this?", "/quit"])
    monkeypatch.setattr("builtins.input", lambda prompt: next(lines))
    assert main(["chat", str(saved_mllama(tmp_path)), "--image", str(cat), "--max-new-tokens", "4"]) == 0
    assert ["cached" in line for line in capsys.readouterr().err.splitlines() if line.startswith("[prompt")] == [
        False,
        True,
        False,
    ]


def test_internvl(run, cat, tmp_path):
    pytest.importorskip("torchvision", reason="InternVL's processor needs it")
    tokenizer = tiny.tokenizer()
    tokenizer._set_model_specific_special_tokens(
        {"context_image_token": "<image>", "start_image_token": "[", "end_image_token": "]", "video_token": "~"}
    )
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    images = transformers.GotOcr2ImageProcessor(size={"height": 28, "width": 28}, max_patches=2)
    template = TEMPLATE.replace("IMAGE", "<image>")
    transformers.InternVLProcessor(
        images, tokenizer, transformers.InternVLVideoProcessor(), image_seq_length=4, chat_template=template
    ).save_pretrained(tmp_path)
    tiny.build("internvl-chat").save_pretrained(tmp_path)
    assert "4 of 4" in run("image_question.py", cat, "--model", tmp_path)


def test_phi_on_a_device(run, tmp_path, device, without_triton):
    tiny.build("phi").bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert run("phi.py", "--model", tmp_path, "--prompt", "Why?", "--device", device.type).startswith("Why?")
    assert run.found["model"].dtype == torch.bfloat16
    output, model = run.found["output"].cpu(), run.found["model"].cpu().float()
    logits = tiny.oracle(model)(output[:, :-1]).logits[0, 3:]
    chosen = logits.gather(1, output[0, 4:, None])[:, 0]
    assert (logits.amax(1) - chosen).max() < 0.04 * logits.abs().max()  # Each token is the best, or nearly ties.


@pytest.mark.parametrize(("family", "count"), [("siglip", 3), ("internvl", 4)])
def test_two_ranks_give_the_result_of_one(run, tmp_path, family, count):
    tiny.build(family).save_pretrained(tmp_path)
    transformers.SiglipImageProcessorPil(size={"height": 35, "width": 35}).save_pretrained(tmp_path)
    paths = [tmp_path / f"{name}.png" for name in ("astronaut", "chelsea", "coffee", "rocket")[:count]]
    for path in paths:
        Image.fromarray(getattr(data, path.stem)()).save(path)
    run("encode_images.py", *paths, "--model", tmp_path, "--output", tmp_path / "one")
    output = on_two_ranks("encode_images.py", *paths, "--model", tmp_path, "--output", tmp_path / "two")
    assert "from 2 ranks" in output
    one, two = (load_file(tmp_path / name)["embeddings"] for name in ("one", "two"))
    assert len(one) == count and not torch.equal(one[0], one[1])
    torch.testing.assert_close(two, one)
    stock = tiny.build(family)
    pixels = run.found["prepare"]([Image.open(path) for path in paths], return_tensors="pt")["pixel_values"]
    expected = stock.vision_model(pixels).pooler_output if family == "siglip" else stock(pixels).last_hidden_state[:, 0]
    assert tiny.error(two, expected) < 0.04


def test_remote_code_runs_only_when_asked(run, cat, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    stock, folder = tiny.build("intern-vit"), tmp_path / "model"
    classes = {"AutoConfig": "InternVisionConfig", "AutoModel": "InternVisionModel"}
    stock.config.auto_map = {auto: f"modeling_intern_vit.{name}" for auto, name in classes.items()}
    stock.save_pretrained(folder)
    shutil.copy(sys.modules[type(stock).__module__].__file__, folder)
    transformers.SiglipImageProcessorPil(size={"height": 28, "width": 28}).save_pretrained(folder)
    arguments = ("encode_images.py", cat, "--model", folder, "--output", tmp_path / "out")
    with pytest.raises(ValueError, match="trust_remote_code"):
        run(*arguments)
    run(*arguments, "--trust-remote-code")
    pixels = run.found["prepare"](Image.open(cat), return_tensors="pt")["pixel_values"]
    assert tiny.error(load_file(tmp_path / "out")["embeddings"], stock(pixels).last_hidden_state[:, 0]) < 0.04


def test_two_cards(tmp_path):
    stock, tokenizer = tiny.build("llama"), tiny.tokenizer()
    for each in (stock, tokenizer):
        each.save_pretrained(tmp_path)
    output = on_two_ranks("two_cards.py", "--model", tmp_path, "--low-bit=fp16", "--prompt=Why?", "--max-new-tokens=8")
    given = tokenizer.apply_chat_template([{"role": "user", "content": "Why?"}], add_generation_prompt=True)
    ids = stock.generate(torch.tensor([given["input_ids"]]), max_new_tokens=8)[0, len(given["input_ids"]) :]
    assert output.startswith(tokenizer.decode(ids, skip_special_tokens=True) + "\nbackend")
    assert all(each in output for each in ("0 of 2", "2 of 2", "engine")) and "not sharded" not in output
