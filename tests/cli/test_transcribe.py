"""The `transcribe` command, on a tiny Whisper."""

import json
import re

import peft
import pytest
from speech_models import audio_file, tone, whisper


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, (model, processor) = tmp_path_factory.mktemp("whisper"), whisper()
    for part in (model, processor):
        part.save_pretrained(folder)
    config = peft.LoraConfig(target_modules=["v_proj", "fc2"], lora_alpha=64, init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(folder / "adapter")
    (folder / "short.wav").write_bytes(audio_file(tone(1)))
    (folder / "long.flac").write_bytes(audio_file(tone(3), "flac", "flac"))
    return folder


def test_formats(run, folder):
    files = folder / "short.wav", folder / "long.flac"
    lines = run("transcribe", folder, *files, "--format", "json", "--language", "german").out.splitlines()
    short, long = map(json.loads, lines)
    assert (short["file"], short["language"], short["duration"], long["duration"]) == (str(files[0]), "de", 1, 3)
    assert "".join(each["text"] for each in long["segments"]) == long["text"] != ""
    assert run("transcribe", folder, *files, "--language", "de").out.splitlines()[1] == long["text"]
    for format, start in (("srt", "1\n00:00:0.,"), ("vtt", r"WEBVTT\n\n00:00:0.\.")):
        subtitles = run("transcribe", folder, files[1], "--format", format, "--language", "de").out
        assert re.match(start, subtitles) and subtitles.count("-->") == len(long["segments"])


def test_bench_refuses_a_speech_model(run, folder):
    assert "causal language models" in run("bench", folder, status=1).err


def test_flags_reach_the_model(run, folder):
    flags = ((), ("--prompt", "Some words"), ("--adapter", folder / "adapter", "--dtype", "bfloat16"))
    assert len({run("transcribe", folder, folder / "short.wav", *each).out for each in flags}) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{folder} {folder}/config.json", "config.json: the file is damaged, or is not audio"),
        ("{folder} absent.wav", "No such file or directory: 'absent.wav'"),
        ("{folder} {folder}/short.wav --language xx", "unknown language"),
        ("{folder} a.wav b.wav --format srt", "one at a time"),
        ("{llama} {folder}/short.wav", "LlamaForCausalLM does not transcribe"),
    ],
)
def test_expected_failures_are_one_line(run, folder, llama_folder, arguments, message):
    arguments = arguments.format(folder=folder, llama=llama_folder).split()
    line = run("transcribe", *arguments, status=1).err.splitlines()[-1]
    assert line.startswith("ipex-lowbit: error: ") and message in line
