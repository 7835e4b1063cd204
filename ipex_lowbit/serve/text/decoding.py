"""From new tokens to the text that may be shown so far."""

import codecs
import re
from collections.abc import Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from ...prompts import special_tokens

_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    """Each token's bytes. It reads only the tokenizer's decoder, so another thread may be tokenizing meanwhile."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self._join, self.special = tokenizer.convert_tokens_to_string, special_tokens(tokenizer)
        self._names = {token: name for name, token in tokenizer.get_vocab().items()}
        self._bytes: list[bytes | None] = [None] * size

    def __getitem__(self, token: int) -> bytes:
        if (known := self._bytes[token]) is None:
            known = self._bytes[token] = self._spell(self._names.get(token, ""))
        return known

    def _spell(self, name: str) -> bytes:
        text = self._join(["a", name])[1:] if name else ""  # Some decoders drop the space of a text's first token.
        if "\ufffd" not in text or "\ufffd" in name:
            return text.encode()
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        return b"".join(bytes([_BYTE_OF[each]]) if each in _BYTE_OF else each.encode() for each in name)

    def as_first(self, token: int) -> bytes:
        """The token's bytes at the start of a text."""
        spelled = self[token]
        drops_space = spelled.startswith(b" ") and not self._join([self._names[token]]).startswith(" ")
        return spelled[1:] if drops_space else spelled


class TextStream:
    """Holds back a character whose bytes are not all there, and text that may become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.has_stopped = False

    def add(self, data: bytes, is_last: bool) -> str:
        text = self._held + self._decoder.decode(data, is_last)
        if not self._stops:
            return text
        if places := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(places)]
        free = len(text) if is_last else min(_where_it_may_begin(stop, text) for stop in self._stops)
        self._held = text[free:]
        return text[:free]


def _where_it_may_begin(stop: str, text: str) -> int:
    place = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return len(text) if place < 0 else place
