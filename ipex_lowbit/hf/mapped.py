"""Releases a checkpoint's mapped pages as its tensors are consumed, so that loading never holds both forms whole."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from ..backends.cpu.memory import advise, empty_weight

_MAPS = Path("/proc/self/maps")
_KNOWS_MAPS = sys.platform == "linux" and _MAPS.exists()  # Elsewhere, any tensor may be a view of a file.


class MappedFiles:
    def __init__(self, files: Iterable[str]) -> None:
        self.paths = {os.path.realpath(file) for file in files if str(file).endswith(".safetensors")}
        self._ranges: list[range] | None = None

    def holds(self, tensor: Tensor) -> bool:
        if self._ranges is None:  # The loader has opened every file before it hands over a tensor.
            text = _MAPS.read_text(errors="replace") if _KNOWS_MAPS else ""
            lines = [line.split(maxsplit=5) for line in text.splitlines()]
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
        if not tensor.is_cpu or (_KNOWS_MAPS and not self.holds(tensor)):
            return tensor
        copy = empty_weight(tuple(tensor.shape), tensor.dtype).copy_(tensor.detach())
        self.release(tensor)
        return copy
