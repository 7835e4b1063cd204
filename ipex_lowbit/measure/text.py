"""Reads text files in the common Unicode encodings, and cuts text into windows of tokens."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from charset_normalizer import from_bytes
from torch import Tensor

_UTF_16_AND_32 = ["utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# Nearly any bytes decode as UTF-16, so it is a candidate only for a file with bytes that 8-bit text does not have.
_NOT_8_BIT = re.compile(rb"[\0-\x08]|\A(\xff\xfe|\xfe\xff)")


def read_text(path: str | os.PathLike[str]) -> str:
    """Reads UTF-8, -16 or -32, with or without a byte order mark. Every kind of line end becomes a newline."""
    data = Path(path).read_bytes()
    candidates = ["utf_8", *(_UTF_16_AND_32 if _NOT_8_BIT.search(data) else ())]
    if (match := from_bytes(data, cp_isolation=candidates, preemptive_behaviour=False).best()) is None:
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
        raise ValueError(f"{path} is not UTF-8, UTF-16 or UTF-32 text (line {line}). Save it as UTF-8.")
    text = str(match)
    if "\0" in text:
        line = text.partition("\0")[0].count("\n") + 1
        raise ValueError(f"{path} has a NUL character (line {line}): it is not plain text. Save it as UTF-8.")
    if not text.strip():
        raise ValueError(f"{path} holds no text.")
    return re.sub(r"\r+\n|\r", "\n", text)


def token_windows(tokenizer: Any, text: str, length: int, count: int, from_end: bool = False) -> list[Tensor]:
    """Returns up to `count` consecutive [1, length] windows. A text shorter than that gives one short window."""
    if length < 2 or count < 1:
        raise ValueError(f"Windows need at least 2 tokens and a count of at least 1, not {length} and {count}.")
    ids = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
    if len(ids) < 2:
        raise ValueError("The text is shorter than two tokens.")
    usable = min(count, len(ids) // length) * length or len(ids)
    return [window[None] for window in (ids[-usable:] if from_end else ids[:usable]).split(length)]
