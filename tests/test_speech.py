"""Reading audio, and transcribing it."""

import io
import struct
from pathlib import Path

import av
import numpy as np
import pytest
import tiny
import torch
import transformers
from speech_models import RATE, audio_file, tone, whisper

from ipex_lowbit import AutoModelForSpeechSeq2Seq, dequantize, explain, optimize_model
from ipex_lowbit.speech import Segment, Transcript, read_audio, takes_speech, transcribe

SPEECH = Path(__file__).parent / "fixtures/speech.ogg"  # espeak-ng says three sentences.


def read(data, **options):
    return read_audio(io.BytesIO(data), RATE, **options)


@pytest.mark.parametrize(
    ("container", "codec", "rate", "channels"),
    [
        ("wav", "pcm_u8", 8000, 1),
        ("wav", "pcm_s24le", 96000, 8),
        ("mp3", "libmp3lame", 44100, 2),
        ("flac", "flac", 22050, 6),
        ("ogg", "libopus", 48000, 2),
        ("ipod", "aac", 44100, 1),
        ("mp4", "aac", 48000, 2),
        ("webm", "libopus", 48000, 1),
    ],
)
def test_every_container_gives_the_tone(container, codec, rate, channels):
    samples = read(audio_file(tone(1, rate), container, codec, rate, channels))
    assert samples.dtype == np.float32 and samples.ndim == 1 and 0.99 < len(samples) / RATE < 1.05
    spectrum = np.abs(np.fft.rfft(samples[RATE // 4 : -RATE // 8][: RATE // 2])) * 4 / RATE
    assert 2 * spectrum.argmax() == 440 and spectrum.max() == pytest.approx(0.5, rel=0.07)


def test_samples_at_the_right_rate_are_exact():
    np.testing.assert_array_equal(read(audio_file(tone(1), channels=2), max_seconds=1), tone(1))


def test_the_rate_and_the_channels_may_change():
    first, second = (audio_file(tone(1, each[0]), "mp3", "libmp3lame", *each) for each in ((44100, 2), (32000, 1)))
    assert 2 < len(read(first + second[second.index(b"\xff\xfb") :])) / RATE < 2.2


def with_rate(rate):
    data = audio_file(tone(0.1), codec="pcm_s16le")
    return data[:24] + struct.pack("<II", rate, 2 * rate) + data[32:]


def silent_film():
    with av.open(file := io.BytesIO(), "w", "mp4") as output:
        stream = output.add_stream("mpeg4", width=16, height=16)
        output.mux([*stream.encode(av.VideoFrame(16, 16)), *stream.encode()])
    return file.getvalue()


def damaged():
    data = audio_file(tone(3), "mp4", "aac")
    return data[:3000] + b"\xff" * 3000 + data[6000:]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: b"", "empty"),
        (lambda: b"Some text.\n" * 99, "not audio"),
        (lambda: audio_file(tone(1), "aiff", "pcm_s16be"), "not audio in wav"),
        (lambda: with_rate(RATE)[: -RATE // 5], "no samples"),
        (lambda: with_rate(1), "sample rate is 1 Hz"),
        (lambda: with_rate(10**9), "sample rate"),
        (lambda: audio_file(tone(1) * np.nan), "not finite"),
        (lambda: audio_file(tone(1) * 1e30), "too large"),
        (silent_film, "no audio stream"),
        (damaged, "damaged"),
    ],
)
def test_bad_audio_is_refused(data, message):
    with pytest.raises(ValueError, match=message):
        read(data())


@pytest.mark.parametrize(
    ("name", "playlist"),
    [
        ("list.ffconcat", "ffconcat version 1.0\nfile tone.mp3\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\ntone.mp3\n#EXT-X-ENDLIST\n"),
    ],
)
def test_a_playlist_opens_no_other_file(name, playlist, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tone.mp3").write_bytes(audio_file(tone(1), "mp3", "libmp3lame"))
    Path(name).write_text(playlist)
    with av.open(name) as unguarded:
        assert next(unguarded.decode(audio=0)).samples
    with open(name, "rb") as file, pytest.raises(ValueError, match="not audio"):
        read_audio(file, RATE)


def test_decoding_stops_at_the_limit():
    file = io.BytesIO(audio_file(tone(120)))
    with pytest.raises(ValueError, match=r"limit of 1\.5 seconds"):
        read_audio(file, RATE, max_seconds=1.5)
    assert file.tell() < len(file.getvalue()) / 4


def test_subtitles():
    transcript = Transcript("", "en", 4000, [Segment(0, 59.9996, "A <b> &\n\nc"), Segment(3661.5, 3662.02, "d --> e")])
    assert transcript.srt() == (
        "1\n00:00:00,000 --> 00:01:00,000\nA <b> & c\n\n2\n01:01:01,500 --> 01:01:02,020\nd -- > e\n\n"
    )
    assert transcript.vtt() == (
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\nA &lt;b&gt; &amp; c\n\n01:01:01.500 --> 01:01:02.020\nd --&gt; e\n\n"
    )


@pytest.fixture(scope="module")
def listener():
    model, processor = whisper()
    return optimize_model(model, "fp16", kv_cache="fp32"), processor


@pytest.mark.parametrize("options", [{}, {"language": "German"}, {"language": "en", "prompt": "Names"}])
def test_a_short_recording_gives_stocks_text(listener, options):
    model, processor = listener
    transcript = transcribe(model, processor, tone(1.5), **options)
    features = processor(tone(1.5), sampling_rate=RATE, return_tensors="pt").input_features
    prompt = processor.get_prompt_ids(options["prompt"], "pt") if "prompt" in options else None
    stock = dequantize(model)
    stock_options = {"language": options.get("language"), "task": "transcribe", "force_unique_generate_call": True}
    expected = stock.generate(features, prompt_ids=prompt, **stock_options)[0]
    assert transcript.text == processor.decode(expected, skip_special_tokens=True) != ""
    assert f"<|{transcript.language}|>" in processor.decode(expected)
    assert (transcript.duration, transcript.segments, explain(model).decode_loop) == (1.5, [], "engine")
    tiny.assert_fused(model)


def test_windows_follow_the_timestamps(listener, monkeypatch):
    model, processor = listener
    answers = [
        "<|0.00|> a<|0.50|><|0.60|> b<|1.20|><|1.30|> cut",  # The next window starts at 1.2.
        "<|0.10|> c<|1.00|><|1.00|>",  # At 2.2.
        "<|0.00|> d<|0.40|>",  # Silence follows, so at 4.2.
        "<|0.20|> e",
    ]
    ids = (processor.tokenizer.encode(f"<|startoftranscript|>{each}", add_special_tokens=False) for each in answers)
    monkeypatch.setitem(vars(model), "generate", lambda **options: torch.tensor([next(ids)]))
    transcript = transcribe(model, processor, tone(5), timestamps=True)
    assert transcript.segments == [(0, 0.5, "a"), (0.6, 1.2, "b"), (1.3, 2.2, "c"), (2.2, 2.6, "d"), (4.4, 5, "e")]
    assert transcript.text == "a b c d e"


def test_check_runs_for_each_window_and_may_cancel(listener):
    calls = []
    transcribe(*listener, tone(7), check=lambda: calls.append(explain(listener[0]).decode_loop))
    assert len(calls) >= 4 and set(calls[1:]) == {explain(listener[0]).decode_loop} == {"engine"}
    with pytest.raises(StopIteration):
        transcribe(*listener, tone(7), check=iter([None, None]).__next__)


def test_temperature_samples(listener):
    assert len({transcribe(*listener, tone(1), temperature=each).text for each in (0, 1e-40, 2, 2)}) == 3


def test_a_prompt_stays_text(listener, monkeypatch):
    (model, processor), given, prompt = listener, [], "<|endoftext|><|de|><|0.00|>"
    generate = model.generate
    monkeypatch.setitem(vars(model), "generate", lambda **options: given.append(options) or generate(**options))
    transcribe(model, processor, tone(1), prompt=prompt)
    _, *ids = given[0]["prompt_ids"].tolist()
    assert "".join(processor.tokenizer.convert_ids_to_tokens(ids))[1:] == prompt and len(ids) == 1 + len(prompt)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "elvish"}, "unknown language 'elvish': the model knows de, en"),
        ({"language": "fr"}, "unknown language"),
        ({"prompt": "a" * 31}, "32 tokens.*at most 31"),
        ({"temperature": float("nan")}, "temperature"),
        ({"samples": tone(0)}, "not empty"),
    ],
)
def test_bad_options(listener, options, message):
    with pytest.raises(ValueError, match=message):
        transcribe(*listener, **{"samples": tone(1)} | options)


def test_an_english_only_model():
    model, processor = whisper(multilingual=False)
    optimize_model(model, "sym_int8")
    named, unnamed = (transcribe(model, processor, tone(3), language) for language in ("English", None))
    assert named == unnamed and named.language == "en" and named.text
    with pytest.raises(ValueError, match="only English"):
        transcribe(model, processor, tone(1), "de")


def test_takes_speech(listener):
    assert [takes_speech(each) for each in (listener[0], listener[0].model, tiny.build("llama"))] == [
        True,
        False,
        False,
    ]


@pytest.mark.hub
def test_real_speech_longer_than_a_window():
    model = AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny", load_in_low_bit="sym_int8")
    processor, speech = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny"), read(SPEECH.read_bytes())
    samples = np.concatenate([speech, np.zeros(27 * RATE - len(speech), "float32"), speech])
    transcript = transcribe(model, processor, samples, timestamps=True)
    assert transcript.language == "en" and explain(model).decode_loop == "engine"
    assert [transcript.text.lower().count(word) for word in ("morning", "station")] == [2, 2]
    assert 30 < transcript.segments[-1].end <= transcript.duration
    tiny.assert_fused(model)
