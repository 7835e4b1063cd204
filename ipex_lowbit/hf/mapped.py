"""Releases a checkpoint's mapped pages as its tensors are consumed, so that loading never holds both forms whole."""

import os
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from ..backends.cpu.memory import advise, empty_weight


class MappedFiles:
    def __init__(self, files: Iterable[str]) -> None:
        self.paths = {os.path.realpath(file) for file in files if str(file).endswith(".safetensors")}
        self._ranges: list[range] | None = None

    def holds(self, tensor: Tensor) -> bool:
        if self._ranges is None:  # The loader has opened every file before it hands over a tensor.
            maps = Path("/proc/self/maps")
            lines = (
                [line.split(maxsplit=5) for line in maps.read_text(errors="replace").splitlines()]
                if maps.exists()
                else []
            )
            self._ranges = [
                range(*(int(end, 16) for end in line[0].split("-"))) for line in lines if line[-1] in self.paths
            ]
        return any(tensor.data_ptr() in each and tensor.data_ptr() + tensor.nbytes - 1 in each for each in self._ranges)

    def release(self, tensor: Tensor) -> None:
        """Drops a loaded tensor's pages if they map a checkpoint file.

        A file's pages come back if they are read again, but any other pages would be lost.
        """
        if tensor.is_cpu and tensor.is_contiguous() and self.holds(tensor):
            advise(tensor.data_ptr(), tensor.nbytes, "MADV_DONTNEED")

    def copy_out(self, tensor: Tensor) -> Tensor:
        """Copies a tensor out of its mapped file. A view would pin the file, and crash the process if that shrank."""
        if not tensor.is_cpu or (Path("/proc/self/maps").exists() and not self.holds(tensor)):
            return tensor
        copy = empty_weight(tuple(tensor.shape), tensor.dtype).copy_(tensor.detach())
        self.release(tensor)
        return copy
