"""Ctrl-C, `/clear` and the terminal in `chat`."""

import io
import os
import re
import select
import signal
import subprocess
import sys

import pytest
import tiny
from PIL import Image

from ipex_lowbit import explain, optimize_model
from ipex_lowbit.cli.conversation import Conversation, _TimingStreamer
from ipex_lowbit.engine import Engine


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A shell starts a background job with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def start(family="llama-biased"):
    stock = tiny.build(family)
    options = {"max_new_tokens": 9, "do_sample": False, "suppress_tokens": [0, 1, 2, 4, 100]}
    return Conversation(optimize_model(stock, "fp16", kv_cache="fp32"), tiny.tokenizer(), "Be brief.", **options)


def press_ctrl_c(patch, owner, method, call, times=1):
    """Sends the real signal after a method's call of that number."""
    original, calls = getattr(owner, method), []

    def wrapper(*args, **kwargs):
        calls.append(original(*args, **kwargs))
        for _ in range(times if len(calls) == call else 0):
            signal.raise_signal(signal.SIGINT)
        return calls[-1]

    patch.setattr(owner, method, wrapper)


def assert_goes_on_as_if_uncached(conversation):
    fresh = Conversation(conversation.model, conversation.prompter.processor, None, **conversation.options)
    fresh.messages = list(conversation.messages)
    turn, _ = conversation.say("Go on", []), fresh.say("Go on", [])
    assert conversation.messages == fresh.messages and (turn.new_tokens, turn.was_stopped) == (9, False)
    assert explain(conversation.model).decode_loop == "engine"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    return turn


@pytest.mark.parametrize(("family", "presses"), [("llama-biased", 1), ("llama-biased", 2), ("lfm2", 1), ("gemma3", 1)])
def test_ctrl_c_stops_the_answer(family, presses, monkeypatch, capsys):
    conversation = start(family)
    conversation.say("Hello", [])
    capsys.readouterr()
    press_ctrl_c(monkeypatch, _TimingStreamer, "put", 4, presses)
    turn = conversation.say("More", [])
    assert turn.was_stopped and turn.new_tokens == len(conversation.messages[-1]["content"]) == 5 - presses
    assert capsys.readouterr().out == conversation.messages[-1]["content"] + "\n"
    assert bool(assert_goes_on_as_if_uncached(conversation).cached_tokens) == (presses == 1)


def test_ctrl_c_in_the_prefill_takes_the_message_back(monkeypatch):
    conversation = start()
    conversation.say("Hello", [])
    before = list(conversation.messages)
    press_ctrl_c(monkeypatch, Engine, "step", 1)
    with pytest.raises(KeyboardInterrupt):
        conversation.say("A long text", [])
    assert conversation.messages == before
    assert_goes_on_as_if_uncached(conversation)


def test_ctrl_c_ends_generate_and_not_chat(run, llama_folder, monkeypatch):
    with monkeypatch.context() as patch:
        press_ctrl_c(patch, _TimingStreamer, "put", 3)
        assert len(run("generate", llama_folder, "-p", "Hello", status=130).out) == 3 + 1
    press_ctrl_c(monkeypatch, _TimingStreamer, "put", 1)
    monkeypatch.setattr("sys.stdin", io.StringIO("Unheard\nHello\n"))
    err = run("chat", llama_folder, "--max-new-tokens", 2).err
    assert "forgotten" in err and "prompt: 23 tokens, " in err


def test_clear_keeps_only_the_system_prompt(run, llama_folder, monkeypatch, tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "image.png")  # This model would refuse it.
    monkeypatch.setattr("sys.stdin", io.StringIO("/clear\nHello\nMore\n/clear\nHello\n"))
    out, err = run("chat", llama_folder, "--system", "Hi", "--image", tmp_path / "image.png", "--max-new-tokens", 5)
    assert out[:6] == out[12:] and err.count(f"prompt: {len('system: Hi_user: Hello_assistant: ')} tokens, ") == 2


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
def test_at_a_terminal(llama_folder, tmp_path):
    keyboard, terminal = os.openpty()
    command = ["-m", "ipex_lowbit", "chat", str(llama_folder), "--max-new-tokens", "1000000", "--threads", "1"]
    # The process becomes the terminal's own, so that the terminal turns Ctrl-C into a signal.
    login = "import os, sys; os.login_tty(0); os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    environment = os.environ | {"TERM": "xterm", "HOME": str(tmp_path), "PROMPT_TOOLKIT_NO_CPR": "1"}
    process = subprocess.Popen([sys.executable, "-c", login, *command], stdin=terminal, env=environment)
    os.close(terminal)
    screen = b""

    def wait_for(pattern):
        nonlocal screen
        while not (found := re.search(pattern, screen, re.DOTALL)):
            assert select.select([keyboard], [], [], 300)[0], screen
            screen += os.read(keyboard, 1 << 16)
        screen = screen[found.end() :]
        return found

    def enter(keys):
        wait_for(rb"\x1b\[\?2004h.*?>")  # The prompt turns bracketed paste on.
        os.write(keyboard, keys)

    def prompt_tokens_of(keys):
        enter(keys)
        wait_for(rb"\x1b\[\?2004l.*?[^\x1b]{40}")
        os.write(keyboard, b"\x03")
        return int(wait_for(rb"\[prompt: (\d+) tokens, [^\n]*stopped")[1]) - len("user: \nassistant: ")

    try:
        enter(b"dropped\x03")
        assert prompt_tokens_of(b"\x1b[200~one\rtwo\x1b[201~xx\x7f\x7f\r") == len("one\ntwo")
        enter(b"/clear\r")
        assert prompt_tokens_of(b"/cl\x15\x10\x10!\r") == len("one\ntwo!")
        enter(b"\x04")
        assert process.wait(300) == 0 and not list(tmp_path.glob("*history*"))
    finally:
        process.kill()
        os.close(keyboard)
