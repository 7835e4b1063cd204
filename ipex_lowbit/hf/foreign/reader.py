"""What the readers of all methods share."""

import re
import reprlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...errors import CheckpointError
from ...formats import BLOCK
from ...formats.base import ceil_div
from .files import Entry
from .matrix import QuantizedMatrix
from .refusals import variant_refusal

# These scale activations and the cache, and not weights. A reader that does not take one leaves it out.
ACTIVATION_SCALES = re.compile(r"(^|\.)((input|output|activation|q|k|v|kv|prob)_(scale|zero_point)|input_scale_ub)$")


class Reader(ABC):
    """Reads one method's tensors. A constructor checks the settings, and refuses the variants that it does not read."""

    label: ClassVar[str]
    parts: ClassVar[tuple[str, ...]]  # A quantized linear may store these tensors.
    marks: ClassVar[tuple[str, ...]]  # Any of these shows that a linear is quantized.

    def entries(self, tensors: Mapping[str, Tensor]) -> list[Entry]:
        """Groups the tensors of each quantized weight."""
        modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            leaf = key.rpartition(".")[2]
            modules[key.removesuffix(leaf)][leaf] = tensor
        found = []
        for prefix, own in modules.items():
            if self.is_quantized(own):
                for leaf in own.keys() - {*self.parts, "bias"}:
                    if not ACTIVATION_SCALES.search(leaf):
                        raise variant_refusal(f"the tensor {prefix}{leaf} in a module of {self.label} weights")
                found.append(Entry(f"{prefix}weight", prefix, {leaf: own[leaf] for leaf in self.parts if leaf in own}))
        return found

    def is_quantized(self, module: Mapping[str, Tensor]) -> bool:
        return any(mark in module for mark in self.marks)

    @abstractmethod
    def outputs(self, entry: Entry) -> int:
        """Returns the number of rows that the entry's tensors claim."""

    @abstractmethod
    def read(self, entry: Entry, rows: int, cols: int) -> QuantizedMatrix:
        """Checks the entry against the model's sizes and the settings. It unpacks no codes."""

    def experts(self, entry: Entry, shape: torch.Size, transposed: bool) -> list[Entry]:
        """Splits an entry that holds a whole stack, which the model holds in `shape`, into its matrices."""
        raise variant_refusal(f"a whole stack of experts, {entry.name}, as one {self.label} tensor")


def malformed(name: str, value: Any, should_be: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint's quantization_config is malformed: {name} is {reprlib.repr(value)}, not {should_be}."
    )


def setting(settings: Mapping[str, Any], name: str, kind: type, default: Any = None) -> Any:
    """Returns a setting of that type, or the default if it is absent or null."""
    if (value := settings.get(name)) is None:
        return default
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise malformed(name, value, f"of type {kind.__name__}")
    return value


def checked_bits(label: str, bits: int | None, readable: Collection[int]) -> int:
    if bits is None:
        raise malformed("bits", None, "a number")
    if bits not in readable:
        raise variant_refusal(f"{label} weights of {bits} bits")
    return bits


def checked_group_size(size: int) -> int:
    """Returns the size, which is -1 for one group in each row."""
    if size != -1 and size < 1:
        raise malformed("group_size", size, "positive or -1")
    if size != -1 and size % BLOCK:
        raise variant_refusal(f"group size {size} (our formats have one scale for each {BLOCK} weights)")
    return size


def matching_group_size(entry: Entry, part: str, groups: int, cols: int, sizes: Iterable[int]) -> int:
    """Returns the one of the config's group sizes that cuts `cols` inputs into as many groups as the tensor has."""
    sizes = list(dict.fromkeys(sizes))
    for size in sizes:
        if ceil_div(cols, width := cols if size == -1 else size) == groups:
            return width
    raise entry.error(
        part,
        f"has shape {tuple(entry.tensors[part].shape)}: {groups} groups in {cols} inputs contradict the config's "
        f"group_size, {' or '.join(map(str, sizes))}",
    )


def input_order(entry: Entry, part: str, cols: int, group_size: int) -> Tensor | None:
    """Returns the order that sorts the inputs by their group, or None if they are sorted already."""
    groups = entry.take(part, (torch.int32, torch.int64), (cols,)).long()
    regular = torch.arange(cols) // group_size
    if torch.equal(groups, regular):
        return None
    if groups.min() < 0 or groups.max() > regular[-1]:
        raise entry.error(part, f"is out of range: it names a group outside 0 to {int(regular[-1])}")
    ordered, order = groups.sort(stable=True)
    if not torch.equal(ordered, regular):
        raise entry.error(part, f"does not put {group_size} inputs in each group")
    return order.int()
