"""Text passes through pipes that have the code page which Windows gives them."""

import io

import pytest

from ipex_lowbit.cli.streams import read_line, write_unicode


@pytest.fixture
def pipe(monkeypatch):
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)

    def replace(name, data=b""):
        monkeypatch.setattr(name, stream := io.TextIOWrapper(io.BytesIO(data), "cp1252"))
        return stream

    return replace


@pytest.mark.parametrize(("text", "encoding"), [("Привет é", "utf-8"), ("你好", "utf-8-sig"), ("café", "cp1252")])
def test_input(text, encoding, pipe):
    pipe("sys.stdin", f"{text}\r\nlast".encode(encoding))
    assert [read_line("> ").strip() for _ in range(2)] == [text, "last"]
    with pytest.raises(EOFError):
        read_line("> ")


def test_utf_16_input_is_refused(pipe):
    pipe("sys.stdin", "Hello\r\n".encode("utf-16"))
    with pytest.raises(ValueError, match="UTF-8"):
        read_line("> ")


@pytest.mark.parametrize(("chosen", "encoding"), [("", "utf-8"), ("cp1252", "cp1252")])
def test_output(chosen, encoding, pipe, monkeypatch):
    stream = pipe("sys.stdout")
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", "win32")
        patch.setenv("PYTHONIOENCODING", chosen)
        write_unicode()
    print("café", end="", flush=True)
    assert stream.buffer.getvalue() == "café".encode(encoding)
