"""Reads a GGUF file's keys by type and range, and records which were read, so that the others can be refused."""

import reprlib
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import CheckpointError

REQUIRED: Any = object()  # A key with this default must be in the file.
ANY: Any = object()  # A key with this neutral value changes nothing, whatever it holds.


@dataclass(frozen=True)
class Strings:
    """Holds an array of strings undecoded, so that a vocabulary is decoded only after the cheaper checks pass."""

    data: bytes
    count: int

    def decode(self) -> list[str]:
        data, at, length_at, strings = self.data, 0, struct.Struct("<Q").unpack_from, []
        for _ in range(self.count):
            start = at + 8
            at = start + length_at(data, at)[0]
            strings.append(data[start:at].decode())
        return strings


def _shown(value: Any) -> str:
    if isinstance(value, Strings):
        return f"an array of {value.count} strings"
    if isinstance(value, np.ndarray):
        return f"an array of {len(value)} {value.dtype.name}"
    return reprlib.repr(value[:100].decode(errors="replace") if isinstance(value, bytes) else value)


class Metadata:
    """Holds a file's keys. Each getter returns its default if the file lacks the key."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path, self.values = path, values
        self._read: set[str] = set()

    def refusal(self, key: str, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path}: {key} is {_shown(self.values.get(key))}, which {cause}.")

    def _get(self, key: str, default: Any, kinds: tuple[type, ...], wanted: str) -> Any:
        self._read.add(key)
        if key not in self.values:
            if default is REQUIRED:
                raise CheckpointError(f"{self.path} lacks the key {key}.")
            return default
        if type(self.values[key]) not in kinds:
            raise self.refusal(key, f"is not {wanted}")
        return self.values[key]

    def integer(self, key: str, default: Any = REQUIRED, *, least: int = 1, most: int) -> Any:
        value = self._get(key, default, (int,), "an integer")
        if key in self.values and not least <= value <= most:
            raise self.refusal(key, f"is not from {least} to {most:,}")
        return value

    def number(self, key: str, default: Any = REQUIRED, *, least: float, most: float) -> Any:
        value = self._get(key, default, (float, int), "a number")
        if key in self.values and not least <= value <= most:
            raise self.refusal(key, f"is not from {least:g} to {most:g}")
        return None if value is None else float(value)

    def flag(self, key: str, default: bool) -> bool:
        return self._get(key, default, (bool,), "true or false")

    def text(self, key: str, default: Any = REQUIRED) -> Any:
        value = self._get(key, default, (bytes,), "a string")
        try:
            return value.decode() if key in self.values else value
        except UnicodeDecodeError:
            raise self.refusal(key, "is not UTF-8") from None

    def texts(self, key: str, default: Any = REQUIRED, *, most: int) -> Any:
        value = self._get(key, default, (Strings,), "an array of strings")
        if key not in self.values:
            return value
        if value.count > most:
            raise self.refusal(key, f"is more than the {most:,} that there is room for")
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise self.refusal(key, "is not all UTF-8") from None

    def is_array(self, key: str) -> bool:
        return isinstance(self.values.get(key), np.ndarray)

    def array(self, key: str, default: Any = REQUIRED, *, integers: bool, length: int | None = None) -> Any:
        wanted = f"an array of {'' if length is None else f'{length} '}{'integers' if integers else 'finite numbers'}"
        value = self._get(key, default, (np.ndarray,), wanted)
        if key not in self.values:
            return value
        right_kind = value.dtype.kind in ("iub" if integers else "iuf")
        if not right_kind or length not in (None, len(value)) or not np.isfinite(value).all():
            raise self.refusal(key, f"is not {wanted}")
        return (value.astype(np.uint8) if value.dtype.kind == "b" else value).tolist()

    def refuse_unread(self, prefix: str, neutral: Mapping[str, Any]) -> None:
        """Refuses each key under `prefix` that no getter asked for, unless it holds a value that changes nothing."""
        for key, value in self.values.items():
            if key.startswith(prefix) and key not in self._read:
                harmless = neutral.get(key.removeprefix(prefix), ())
                if harmless is not ANY and (isinstance(value, np.ndarray) or value not in harmless):
                    raise self.refusal(key, "ipex-lowbit does not apply")
