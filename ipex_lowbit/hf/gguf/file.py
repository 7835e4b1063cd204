"""A GGUF model as one set of keys and tensors, however many shards llama.cpp's gguf-split has cut it into."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import CheckpointError
from .header import MAX_TENSORS, StoredTensor, read_header
from .metadata import Metadata

MAX_SHARDS = 1 << 12
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: Metadata
    tensors: dict[str, StoredTensor]
    _taken: set[str] = field(default_factory=set)

    @property
    def architecture(self) -> str:
        return self.metadata.text("general.architecture")

    def take(self, name: str) -> StoredTensor:
        """Returns a tensor that holds settings, and records that it is no weight."""
        if name not in self.tensors:
            raise CheckpointError(f"{self.path} is missing the tensor {name}.")
        self._taken.add(name)
        return self.tensors[name]

    def weights(self) -> dict[str, StoredTensor]:
        return {name: tensor for name, tensor in self.tensors.items() if name not in self._taken}


def _position(metadata: Metadata) -> tuple[int, int]:
    """Returns the shard's index and the number of shards. A merged file stores a count of 0, which means one."""
    count = metadata.integer("split.count", 1, least=0, most=MAX_SHARDS) or 1
    return metadata.integer("split.no", 0, least=0, most=count - 1), count


def _tensor_total(metadata: Metadata) -> int | None:
    return metadata.integer("split.tensors.count", None, least=0, most=MAX_TENSORS)


def _join_shards(name: str, given: Metadata, locate: Callable[[str], Path]) -> tuple[Metadata, list[StoredTensor]]:
    (index, count), total = _position(given), _tensor_total(given)
    parts = _SHARD.fullmatch(name)
    if not parts or (int(parts[2]), int(parts[3])) != (index + 1, count):
        raise CheckpointError(
            f"{given.path} is shard {index + 1} of {count}. The others can be found only if its name ends in "
            f"-{index + 1:05}-of-{count:05}.gguf."
        )
    first, tensors = given, []
    for number in range(count):
        path = locate(f"{parts[1]}-{number + 1:05}-of-{count:05}.gguf")
        if not path.is_file():
            raise CheckpointError(f"{path} is missing: it is shard {number + 1} of the model's {count}.")
        metadata, held = read_header(path)
        tensors += held
        if (_position(metadata), _tensor_total(metadata)) != ((number, count), total) or len(tensors) > MAX_TENSORS:
            raise CheckpointError(f"{path} is not shard {number + 1} of the model that {given.path.name} belongs to.")
        first = first if number else metadata
    if total not in (None, len(tensors)):
        raise given.refusal("split.tensors.count", f"is not the {len(tensors)} tensors that the shards hold")
    return first, tensors


def open_gguf(name: str, locate: Callable[[str], Path] = Path) -> GgufFile:
    """Opens a whole file, or a sharded model by any of its shards. `locate` gives the path of a file by its name."""
    metadata, tensors = read_header(locate(name))
    if _position(metadata)[1] > 1:
        metadata, tensors = _join_shards(name, metadata, locate)
    by_name: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if by_name.setdefault(tensor.name, tensor) is not tensor:
            raise CheckpointError(f"{tensor.path} is damaged: the tensor {tensor.name!r} appears twice.")
    return GgufFile(metadata.path, metadata, by_name)
