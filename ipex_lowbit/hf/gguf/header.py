"""Parses the header of one GGUF file. Every count and length is compared with the file's size before it is used."""

import math
import mmap
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValueType

from ...errors import CheckpointError
from .metadata import Metadata, Strings

MAX_HEADER_BYTES = 64 << 20
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 15
MAX_ARRAY_ITEMS = 1 << 22  # This limit is for all arrays together.
MAX_STRINGS = 1 << 21  # This limit is for all arrays together.
MAX_NAME_BYTES = 1 << 10

_NUMBERS = {
    GGUFValueType[name]: np.dtype(name.lower()).newbyteorder("<")
    for name in ("UINT8", "INT8", "UINT16", "INT16", "UINT32", "INT32", "UINT64", "INT64", "FLOAT32", "FLOAT64", "BOOL")
}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]  # The shape is in torch's order, which is the reverse of the file's.
    type: GGMLQuantizationType
    path: Path
    start: int
    size: int  # The size is in bytes.

    def read(self) -> np.ndarray:
        """Returns the tensor's bytes, with one row of bytes for each row of values."""
        data = np.fromfile(self.path, np.uint8, self.size, offset=self.start)
        if len(data) != self.size:
            raise CheckpointError(f"{self.path} was truncated while it was read.")
        return data.reshape(self.shape[0] if len(self.shape) > 1 else 1, -1)

    def split(self, sizes: Sequence[int]) -> list["StoredTensor"]:
        """Cuts the tensor along its first axis."""
        parts, start, block = [], self.start, GGML_QUANT_SIZES[self.type][0]
        for size in sizes:
            shape, part_bytes = (size, *self.shape[1:]), self.size * size // self.shape[0]
            if shape[-1] % block:
                raise CheckpointError(f"{self.path}: the parts of {self.name} are not whole {self.type.name} blocks.")
            parts.append(replace(self, shape=shape, start=start, size=part_bytes))
            start += part_bytes
        return parts

    def unbind(self) -> Iterator["StoredTensor"]:
        """Yields the tensors that this one stacks."""
        size = self.size // self.shape[0]
        for start in range(self.start, self.start + self.size, size):
            yield replace(self, shape=self.shape[1:], start=start, size=size)


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.at = path, data, 0
        self.subject = "the header"  # Error messages use this to name what is being read.
        self.items = self.strings = 0

    def damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is damaged: {self.subject} {cause}.")

    def check_end(self, end: int) -> None:
        if end > len(self.data):
            raise _unreadable(self.path, f"{self.subject} runs past the end of the file")
        if end > MAX_HEADER_BYTES:
            raise self.damaged(f"makes the header longer than the limit of {MAX_HEADER_BYTES >> 20} MiB")

    def take(self, size: int) -> bytes:
        self.check_end(self.at + size)
        self.at += size
        return self.data[self.at - size : self.at]

    def unsigned(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, what: str, limit: int, size: int = 8) -> int:
        if (count := self.unsigned(size)) > limit:
            raise self.damaged(f"claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def text(self, limit: int) -> str:
        try:
            return self.take(self.count("bytes of text", limit)).decode()
        except UnicodeDecodeError:
            raise self.damaged("is not UTF-8") from None

    def numbers(self, kind: int, count: int) -> np.ndarray:
        if kind not in _NUMBERS:
            raise self.damaged("is an array of arrays" if kind == GGUFValueType.ARRAY else f"has unknown type {kind}")
        dtype = _NUMBERS[GGUFValueType(kind)]
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def skip_strings(self, count: int) -> None:
        data, at, length_at = self.data, self.at, _LENGTH.unpack_from
        try:
            for _ in range(count):
                at += 8 + length_at(data, at)[0]
        except (struct.error, OverflowError):
            at = len(data) + 1
        self.check_end(at)
        self.at = at

    def value(self) -> Any:
        kind = self.unsigned(4)
        if kind == GGUFValueType.STRING:
            return self.take(self.unsigned(8))
        if kind != GGUFValueType.ARRAY:
            return self.numbers(kind, 1).item()
        kind, count = self.unsigned(4), self.count("array items", MAX_ARRAY_ITEMS)
        self.items += count
        self.strings += count * (kind == GGUFValueType.STRING)
        if self.items > MAX_ARRAY_ITEMS or self.strings > MAX_STRINGS:
            raise self.damaged(f"passes the limit of {MAX_ARRAY_ITEMS:,} array items or {MAX_STRINGS:,} strings")
        if kind != GGUFValueType.STRING:
            return self.numbers(kind, count)
        start = self.at
        self.skip_strings(count)
        return Strings(self.data[start : self.at], count)

    def metadata(self, count: int) -> Metadata:
        values: dict[str, Any] = {}
        for index in range(count):
            self.subject = f"the name of key {index}"
            key = self.text(MAX_NAME_BYTES)
            self.subject = f"the key {key!r}"
            if key in values:
                raise self.damaged("appears twice")
            values[key] = self.value()
        return Metadata(self.path, values)

    def tensor(self, index: int) -> StoredTensor:
        """Parses one tensor's description. Its `start` counts from the end of the header."""
        self.subject = f"the name of tensor {index}"
        name = self.text(MAX_NAME_BYTES)
        self.subject = f"the tensor {name!r}"
        shape = tuple([self.unsigned(8) for _ in range(self.count("dimensions", 4, size=4))][::-1])
        kind, start = self.unsigned(4), self.unsigned(8)
        if kind not in GGML_QUANT_SIZES:
            raise self.damaged(f"has type {kind}, which the gguf package does not know")
        stored_type = GGMLQuantizationType(kind)
        block, block_bytes = GGML_QUANT_SIZES[stored_type]
        if not shape or 0 in shape or shape[-1] % block:
            raise self.damaged(f"has shape {shape}, which is not whole {stored_type.name} blocks")
        return StoredTensor(name, shape, stored_type, self.path, start, math.prod(shape) // block * block_bytes)

    def place(self, tensors: list[StoredTensor], alignment: int) -> list[StoredTensor]:
        """Returns the tensors with their offsets in the file.

        They must tile the rest of the file exactly, so that a wrong type, shape or offset cannot pass unseen.
        """
        base = end = self.at + -self.at % alignment
        placed = []
        for tensor in sorted(tensors, key=lambda each: each.start):
            self.subject, start = f"the tensor {tensor.name!r}", base + tensor.start
            if start + tensor.size > len(self.data):
                raise _unreadable(self.path, f"{self.subject} lies past the end of the file")
            if start != end:
                raise self.damaged("overlaps the one before it" if start < end else "starts after a gap")
            placed.append(StoredTensor(tensor.name, tensor.shape, tensor.type, self.path, start, tensor.size))
            end = start + tensor.size + -tensor.size % alignment
        if len(self.data) > end:
            self.subject = self.subject if tensors else "the header"
            raise self.damaged(f"is followed by {len(self.data) - end:,} bytes that belong to no tensor")
        return placed

    def parse(self) -> tuple[Metadata, list[StoredTensor]]:
        if self.take(4) != b"GGUF":
            raise _unreadable(self.path, "it does not start with the letters GGUF")
        if (version := self.unsigned(4)) not in (2, 3):
            found = "is big-endian" if version in (2 << 24, 3 << 24) else f"has GGUF version {version}"
            raise CheckpointError(f"{self.path} {found}. Little-endian files of versions 2 and 3 are read.")
        tensor_count, key_count = self.count("tensors", MAX_TENSORS), self.count("keys", MAX_KEYS)
        metadata = self.metadata(key_count)
        alignment = metadata.integer("general.alignment", 32, most=1 << 24)
        if alignment & (alignment - 1):
            raise metadata.refusal("general.alignment", "is not a power of two")
        return metadata, self.place([self.tensor(index) for index in range(tensor_count)], alignment)


def _unreadable(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"{path} is missing, truncated or not a GGUF file: {cause}.")


def read_header(path: Path) -> tuple[Metadata, list[StoredTensor]]:
    if not path.is_file():
        raise _unreadable(path, "there is no such file")
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from error
    with data:
        return _Parser(path, data).parse()
