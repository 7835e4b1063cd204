"""Text files as people save them, cut into windows of tokens."""

import codecs
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark shows in the zero byte beside each space and newline. A stray NUL or two is not that.
    even, odd = data[::2].count(0), data[1::2].count(0)
    if max(even, odd) <= max(4 * min(even, odd), len(data) // 40, 2):
        return "utf-8-sig"
    return "utf-16-le" if odd > even else "utf-16-be"


def read_text(path: str | os.PathLike[str]) -> str:
    """UTF-8, -16 or -32, with or without a byte order mark. Every kind of line end becomes a newline."""
    data = Path(path).read_bytes()
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ValueError(f"{path} is not UTF-8 or UTF-16 text (line {line}). Save it as UTF-8.") from None
    if "\0" in text:
        line = text.partition("\0")[0].count("\n") + 1
        raise ValueError(f"{path} has a NUL character (line {line}): it is not plain text. Save it as UTF-8.")
    if not text.strip():
        raise ValueError(f"{path} holds no text.")
    return re.sub(r"\r+\n|\r", "\n", text)


def token_windows(tokenizer: Any, text: str, length: int, count: int, from_end: bool = False) -> list[Tensor]:
    """Up to `count` consecutive [1, length] windows. A text shorter than one window gives one short window."""
    if length < 2 or count < 1:
        raise ValueError(f"Windows need at least 2 tokens and a count of at least 1, not {length} and {count}.")
    ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    if len(ids) < 2:
        raise ValueError("The text is shorter than two tokens.")
    usable = min(count, len(ids) // length) * length or len(ids)
    return [window[None] for window in (ids[-usable:] if from_end else ids[:usable]).split(length)]
