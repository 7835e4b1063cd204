"""Reads and writes any language at a terminal, and through pipes and files, which Windows gives a legacy code page."""

import io
import os
import sys
from collections.abc import Callable
from functools import partial


def _is_redirected(stream: io.TextIOWrapper) -> bool:
    """Whether the stream is no terminal, and the user has not chosen its encoding."""
    return not stream.isatty() and not os.environ.get("PYTHONIOENCODING")


def write_unicode() -> None:
    """On Windows, makes redirected output UTF-8. The code page would turn most scripts into question marks."""
    if sys.platform == "win32" and isinstance(sys.stdout, io.TextIOWrapper) and _is_redirected(sys.stdout):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")


def read_line(prompt: str) -> str:
    """Returns a line of standard input, or raises `EOFError`. Redirected input is read as UTF-8 where it can be."""
    if not (isinstance(sys.stdin, io.TextIOWrapper) and _is_redirected(sys.stdin)):
        return input(prompt if sys.stdin.isatty() else "").lstrip("\ufeff")
    sys.stdout.flush()  # The writer may be waiting for the last answer.
    if not (data := sys.stdin.buffer.readline()):
        raise EOFError
    if b"\0" in data:
        raise ValueError("the input has a NUL character, as UTF-16 text has. Send it as UTF-8.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode(sys.stdin.encoding)


def line_reader(prompt: str) -> Callable[[], str]:
    """Returns a function like `read_line`. At a terminal it has editing and history, and takes a paste as one line."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        return partial(read_line, prompt)
    from prompt_toolkit import PromptSession  # Only a terminal needs it.

    return PromptSession[str](prompt).prompt
