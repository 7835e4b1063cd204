"""The command line, on a tiny saved model."""

import io
import json
import re
import shutil
from unittest.mock import MagicMock

import pytest
import tiny
import torch
import transformers
from foreign_files import Gptq, write
from gguf_files import small_model, write_gguf
from huggingface_hub.errors import GatedRepoError

from ipex_lowbit import AutoModelForCausalLM
from ipex_lowbit.measure.text import read_text

TEXT = "The harbour lies at the mouth of a river.\n\nBoats have used it for six hundred years.\n" * 3


@pytest.fixture(scope="module")
def model(llama_folder):
    (llama_folder / "text.txt").write_text(TEXT)
    return llama_folder


def test_generate(run, model):
    out, err = run("generate", model, "-p", "Hello", "--max-new-tokens", 9, "--low-bit", "nf4", "--kv-cache", "fp8")
    assert len(out) == 9 + 1 and re.search(
        r"prompt: 23 tokens.*answer: 9 tokens, [\d.]+ tokens/s.*peak [\d,]+ MB \| cpu-", err
    )
    sampled = [
        run("generate", model, "-p", "Hello", "--max-new-tokens", 9, "--temperature", 2, "--seed", seed).out
        for seed in (1, 1, 2)
    ]
    assert sampled[0] == sampled[1] != sampled[2]


def test_chat_keeps_its_cache(run, model, monkeypatch):
    def talk():
        monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n\n/image cat.png\nAgain\n/quit\nUnheard\n"))
        return run("chat", model, "--max-new-tokens", 6, "--low-bit", "fp16")

    kept = talk()
    assert "after 28 cached" in kept.err and kept.err.count("[prompt") == 2 and "takes no images" in kept.err
    monkeypatch.setattr("ipex_lowbit.cli.conversation.Conversation._rewind", lambda self, ids: 0)
    assert talk().out == kept.out


def test_convert(run, model, tmp_path):
    run(
        "convert",
        model,
        tmp_path,
        "--low-bit",
        "w8a8",
        "--calibration",
        model / "text.txt",
        "--static-activations",
        "qkv",
    )
    assert AutoModelForCausalLM.load_low_bit(tmp_path).model.layers[0].self_attn.q_proj.static_scale > 0
    assert "answer: 3 tokens" in run("generate", tmp_path, "-p", "Hello", "--max-new-tokens", 3).err
    assert "--reference" in run("eval", tmp_path, "--text", model / "text.txt", status=1).err
    assert (
        json.loads(run("eval", tmp_path, "--text", model / "text.txt", "--reference", model, "--json").out)[0]["kl"] > 0
    )


def test_eval(run, model):
    coarse, fine = (
        json.loads(run("eval", model, "--text", model / "text.txt", "--low-bit", name, "--window", 64, "--json").out)
        for name in ("sym_int4", "fp16")
    )
    assert coarse[0]["kl"] > 100 * abs(fine[0]["kl"]) and fine[0]["perplexity"] == pytest.approx(
        fine[1]["perplexity"], rel=1e-3
    )
    header, _, ours, _ = run("eval", model, "--text", model / "text.txt", "--window", 64).out.splitlines()
    row = dict(zip(*([cell.strip() for cell in line.split("|")] for line in (header, ours)), strict=True))
    assert row["model"] == "low-bit" and float(row["kl"]) == pytest.approx(coarse[0]["kl"], rel=0.01)


def test_bench(run, model):
    ours, stock = json.loads(run("bench", model, "--prompt-tokens", 16, "--new-tokens", 4, "--rounds", 1, "--json").out)
    assert ours["backend"].startswith("cpu-") and ours["weights_mb"] < stock["weights_mb"] / 3
    assert (stock["backend"], stock["decode_ratio"]) == ("stock", 1) and ours["decode_tokens_per_s"] > 0
    assert ours["decode_ratio"] == ours["decode_tokens_per_s"] / stock["decode_tokens_per_s"]


def test_doctor(run):
    assert re.search(r"(?s)transformers +5.*cpu back end +cpu-.*portable kernels +ok", run("doctor").out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("generate ./nowhere -p hi", "no such model"),
        (r"generate C:\nowhere -p hi", "there is no folder"),
        ("generate {model} -p hi --low-bit q4", "Choose from"),
        ("generate {model} -p hi --low-bit Q4_K_M", "nearest format is 'rot4'"),
        ("generate {model} -p hi --kv-cache q8_0", "nearest format is 'sym_int8'"),
        ("bench {model}/absent.gguf", "there is no file"),
        ("generate {model} -p hi --image {model}/text.txt", "cannot read the image"),
        ("generate {model} -p hi --device tpu", "not available"),
        ("generate {model} -p hi --temperature -1", "temperature"),
        ("generate {model}/absent.gguf -p hi", "not a GGUF file"),
        ("eval {model} --text {model}/model.safetensors", "text"),
        ("eval {model} --text absent.txt", "absent.txt"),
        ("convert {model} {model}", "would be lost"),
        ("convert {model} {model}/text.txt", "is a file"),
    ],
)
def test_expected_failures_are_one_line(run, model, arguments, message):
    lines = run(*arguments.format(model=model).split(), status=1).err.strip().splitlines()
    assert lines[-1].startswith("ipex-lowbit: error: ") and message in lines[-1]


def test_a_gated_model_and_a_full_disk(run, model, monkeypatch, tmp_path):
    def full(*args, **kwargs):
        raise OSError(28, "No space left on device")

    def gated(*args, **kwargs):
        raise OSError("...") from GatedRepoError("403", response=MagicMock())

    monkeypatch.setattr("transformers.modeling_utils.safe_save_file", full)
    assert "No space left" in run("convert", model, tmp_path, status=1).err and not list(tmp_path.iterdir())
    monkeypatch.setattr("transformers.PreTrainedConfig.get_config_dict", gated)
    assert "some/model: the model is gated" in run("generate", "some/model", "-p", "hi", status=1).err


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_as_people_save_it(tmp_path, encoding, line_end):
    (tmp_path / "text").write_bytes(f"Café\n\n{TEXT}".replace("\n", line_end).encode(encoding))
    assert read_text(tmp_path / "text") == f"Café\n\n{TEXT}"


def test_text_in_a_legacy_encoding_is_not_guessed(tmp_path):
    (tmp_path / "text").write_bytes("One\nCafé au lait".encode("cp1252"))
    with pytest.raises(ValueError, match=r"line 2.*Save it as UTF-8"):
        read_text(tmp_path / "text")


@pytest.mark.parametrize("padding", ["", " "])
def test_a_stray_nul_is_not_taken_for_utf16(tmp_path, padding):
    (tmp_path / "text").write_text(f"One\nline of an export\0 of fixed width{padding}")
    with pytest.raises(ValueError, match=r"NUL character \(line 2\)"):
        read_text(tmp_path / "text")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_chinese_text(tmp_path, encoding):
    (tmp_path / "text").write_bytes("港口位于河口。船只已经使用了六百年。".encode(encoding))
    assert read_text(tmp_path / "text") == "港口位于河口。船只已经使用了六百年。"


@pytest.mark.parametrize("padding", ["", " "])
def test_short_8_bit_text_is_not_taken_for_utf16(tmp_path, padding):
    for text in ("lait€5", "Hello\t±½", "┌──┬──┐", "\x1b[31mred\x1b[0m"):
        (tmp_path / "text").write_bytes(f"{text}{padding}".encode())
        assert read_text(tmp_path / "text") == text + padding
    for text, encoding in (("lait€5", "cp1252"), ("港口位于河口。", "gbk"), ("Гавань", "cp1251")):
        (tmp_path / "text").write_bytes(f"{text}{padding}".encode(encoding))
        with pytest.raises(ValueError, match="Save it as UTF-8"):
            read_text(tmp_path / "text")


def test_a_damaged_config_is_one_line(run, model, tmp_path):
    shutil.copytree(model, folder := tmp_path / "model")
    (folder / "config.json").write_text("[]")
    for command in (("generate", "-p", "hi"), ("convert", tmp_path / "out", "--calibration", model / "text.txt")):
        assert "not a JSON object" in run(command[0], folder, *command[1:], status=1).err


def test_another_tools_checkpoint(run, tmp_path):
    folder, saved = tmp_path / "gptq", tmp_path / "saved"
    write(folder, tiny.build("llama-biased").half(), Gptq(sym=False))
    tiny.tokenizer().save_pretrained(folder)
    assert "asym_int4" in run("convert", folder, saved).out
    prompt = ("-p", "Hello", "--max-new-tokens", 6)
    assert run("generate", folder, *prompt).out == run("generate", saved, *prompt, "--low-bit", "auto").out
    assert "'auto'" in run("generate", folder, *prompt, "--low-bit", "nf4", status=1).err
    assert "would be lost" in run("convert", folder, folder, status=1).err
    assert "--reference" in run("bench", folder, "--reference", saved, status=1).err


def test_a_gguf_file(run, tmp_path):
    path = write_gguf(tmp_path, small_model(), {"tokenizer.chat_template": "{{ messages[0].content }}"})
    run("convert", path, tmp_path / "out")
    answers = [run("generate", each, "-p", "abc", "--max-new-tokens", 5) for each in (path, tmp_path / "out")]
    assert answers[0].out == answers[1].out and all("prompt: 2 tokens" in each.err for each in answers)
    write_gguf(tmp_path, small_model(), {"tokenizer.chat_template": "{{ unclosed"})
    assert "chat template failed" in run("generate", path, "-p", "abc", status=1).err


def test_convert_keeps_the_modules_of_sentence_transformers(run, model, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    config = transformers.BertConfig(vocab_size=101, **tiny.SIZES, num_attention_heads=2)
    tiny.stir(transformers.BertModel(config)).save_pretrained(tmp_path / "bert")
    tiny.tokenizer().save_pretrained(tmp_path / "bert")
    modules = [Transformer(str(tmp_path / "bert")), Pooling(72, "cls"), Dense(72, 8), Normalize()]
    stock = SentenceTransformer(modules=modules, prompts={"query": "query: "}, device="cpu")
    stock.save(str(tmp_path / "float"), create_model_card=False)
    run("convert", tmp_path / "float", tmp_path / "low", "--low-bit", "fp16")
    ours = SentenceTransformer(str(tmp_path / "low"), device="cpu")
    got, expected = (each.encode(["a cat"], prompt_name="query", convert_to_tensor=True) for each in (ours, stock))
    torch.testing.assert_close(got, expected, rtol=0, atol=2e-3)
    assert "modules.json" in run("convert", model, tmp_path / "low", status=1).err
    (tmp_path / "float/modules.json").write_text('[{"path": "../bert", "type": "Pooling"}]')
    assert "outside" in run("convert", tmp_path / "float", tmp_path / "low", status=1).err
