"""A checkpoint's tensors, mapped from its files and checked as they are taken."""

import pickle
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...errors import CheckpointError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def map_tensors(files: Iterable[str]) -> dict[str, Tensor]:
    """Returns every tensor as a view of its file. Nothing is read until it is used."""
    tensors: dict[str, Tensor] = {}
    for file in map(str, files):
        try:
            if file.endswith(".safetensors"):
                with safe_open(file, "pt") as opened:
                    tensors |= {key: opened.get_tensor(key) for key in opened.keys()}  # noqa: SIM118 (not a dict)
            else:
                tensors |= torch.load(file, "cpu", weights_only=True, mmap=True)
        except (OSError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
            raise CheckpointError(f"{file} is missing, truncated or damaged: {error}") from error
    return tensors


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Entry:
    """Holds the tensors that a checkpoint stores for one quantized weight, by what follows `prefix` in their names."""

    name: str  # A float checkpoint would hold the weight under this name.
    prefix: str
    tensors: dict[str, Tensor]

    def __contains__(self, part: str) -> bool:
        return part in self.tensors

    def take(self, part: str, dtypes: Collection[torch.dtype], shape: Sequence[int | None] | None = None) -> Tensor:
        """Returns a tensor that has one of the dtypes and the shape, in which None stands for any size."""
        if (tensor := self.tensors.get(part)) is None:
            raise CheckpointError(f"The checkpoint is missing the tensor {self.prefix}{part}.")
        if tensor.dtype not in dtypes:
            raise self.error(
                part, f"is {dtype_name(tensor.dtype)}, and should be {' or '.join(map(dtype_name, dtypes))}"
            )
        fits = shape is None or (
            tensor.ndim == len(shape)
            and all(size in (None, found) for size, found in zip(shape, tensor.shape, strict=True))
        )
        if not fits or not tensor.numel():
            needed = ", ".join("any" if size is None else str(size) for size in shape or [None])
            raise self.error(part, f"has shape {tuple(tensor.shape)}, but the model and its config need ({needed})")
        return tensor

    def error(self, part: str, cause: str) -> CheckpointError:
        return CheckpointError(f"The checkpoint's tensor {self.prefix}{part} {cause}.")

    def expert(self, number: int, transposed: bool) -> "Entry":
        """Returns one matrix of a stack as [outputs, inputs]. `transposed` says that it is stored the other way."""
        parts = {part: each[number] if each.ndim else each for part, each in self.tensors.items()}
        if transposed:
            parts = {part: each.T if each.ndim == 2 else each for part, each in parts.items()}
        return Entry(self.name, self.prefix, parts)
