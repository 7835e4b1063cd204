"""The transcriptions route, on a tiny Whisper."""

import threading

import openai
import pytest
from servers import InProcess, wait_for
from speech_models import audio_file, tone, whisper

from ipex_lowbit import optimize_model
from ipex_lowbit.serve import limits
from ipex_lowbit.speech import transcribe

PATH = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def listener():
    model, processor = whisper()
    with InProcess(optimize_model(model, "sym_int8"), processor) as server:
        yield server


def ask(server, data=None, **options):
    file = ("sound.wav", audio_file(tone(3)) if data is None else data)
    return server.client.audio.transcriptions.create(model=server.name, file=file, **options)


def test_each_format(listener):
    options = {"language": "de", "prompt": "Names"}
    expected = transcribe(listener.model, listener.processor, tone(3), timestamps=True, **options)
    assert ask(listener, **options).text == ask(listener, response_format="text", **options).strip() == expected.text
    assert [ask(listener, response_format=each, **options) for each in ("srt", "vtt")] == [
        expected.srt(),
        expected.vtt(),
    ]
    verbose = ask(listener, response_format="verbose_json", timestamp_granularities=["segment"], **options)
    assert [(each.start, each.end, each.text) for each in verbose.segments] == expected.segments != []
    assert (verbose.language, verbose.duration) == ("de", 3)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"data": b"#EXTM3U\nsound.wav\n"}, "file"),
        ({"data": b""}, "file"),
        ({"data": audio_file(tone(6))}, "file"),
        ({"language": "xx"}, "language"),
        ({"prompt": "word " * 40}, "prompt"),
        ({"temperature": float("nan")}, "temperature"),
        ({"stream": True}, "stream"),
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities"),
        ({"include": ["logprobs"]}, "include"),
    ],
    ids=range(9),
)
def test_refusals(listener, monkeypatch, options, param):
    monkeypatch.setattr(limits, "AUDIO_SECONDS", 5)
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(listener, **options)
    assert refusal.value.param == param


@pytest.mark.parametrize("kind", ["application/json", "multipart/form-data", "multipart/form-data; boundary=b"])
def test_a_body_that_is_no_form(listener, kind):
    assert listener.call(PATH, b'{"file": "sound.wav"}', **{"Content-Type": kind})[0] == 400


def test_a_disconnect_ends_the_transcription(listener, monkeypatch):
    windows, go_on, encoder = [], threading.Event(), listener.model.get_encoder()
    monkeypatch.setattr(listener.model, "get_encoder", lambda: (windows.append(go_on.wait(60)), encoder)[1])
    head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    form = head + audio_file(tone(20)) + b"\r\n--b--\r\n"
    connection = listener.send(PATH, form, **{"Content-Type": "multipart/form-data; boundary=b"})
    wait_for(lambda: go_on._cond._waiters)
    connection.close()
    listener.wait_until_idle()
    go_on.set()
    ask(listener, audio_file(tone(1)))
    assert len(windows) == 2
