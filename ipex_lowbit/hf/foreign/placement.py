"""Finds which of the model's parameters each quantized matrix fills, by transformers' own rules for the names."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import transformers_internals as internals
from ...errors import CheckpointError
from ...nn.slots import slot_of
from ..mapped import MappedFiles
from .files import Entry
from .matrix import QuantizedMatrix
from .reader import Reader
from .refusals import variant_refusal
from .split_experts import SplitExperts


@dataclass(frozen=True)
class Source:
    """Holds the stored matrices that make up one of the model's, which is a linear's weight or one expert's."""

    entries: list[Entry]
    matrices: list[QuantizedMatrix]
    rows: Tensor | None = None  # This picks rows from the matrices laid end to end. None takes all, in order.

    @property
    def outputs(self) -> int:
        return sum(matrix.rows for matrix in self.matrices) if self.rows is None else len(self.rows)

    def release(self, files: MappedFiles) -> None:
        for entry in self.entries:
            for tensor in entry.tensors.values():
                files.release(tensor.T if tensor.ndim == 2 and not tensor.is_contiguous() else tensor)


class Placement:
    """Maps the name of each parameter that is stored quantized to its sources: one, or one for each expert."""

    def __init__(self, model: Any, key_mapping: dict[str, str] | None, reader: Reader, entries: list[Entry]) -> None:
        self.model, self.reader = model, reader
        self.names = internals.CheckpointNames(model, key_mapping)
        self.sources: dict[str, list[Source]] = {}
        self.unplaced: list[Entry] = []  # These belong to a part that the model lacks, such as another task's head.
        converted: dict[str, list[tuple[str, Entry]]] = defaultdict(list)
        experts = SplitExperts[Entry](self.names)
        for entry in sorted(entries, key=lambda each: self.names.load_order(each.name)):
            key, pattern = self.names.find(entry.name)
            if key in self.names.state and self._holds_whole(pattern, entry):
                self._add(key, self._whole(key, entry))
            elif key in self.names.state and pattern:
                converted[key].append((pattern, entry))
            elif not experts.claim(key, entry):
                self.unplaced.append(entry)
        for key, members in converted.items():
            for name, sources in self._converted(key, members):
                self._add(name, sources)
        for key, stack in experts.stacks().items():
            read = [(own, [reader.read(each, *stack.shape) for each in own]) for own in stack.experts]
            self._add(key, [Source(own, matrices, stack.rows) for own, matrices in read])

    def _add(self, key: str, sources: list[Source]) -> None:
        if self.sources.setdefault(key, sources) is not sources:
            raise CheckpointError(f"The checkpoint holds {key} twice, once as {sources[0].entries[0].name}.")

    def _shape(self, key: str) -> tuple[int, ...]:
        """Returns a parameter's shape with the inputs last."""
        if len(shape := tuple(self.names.state[key].shape)) not in (2, 3):
            raise variant_refusal(f"a quantized tensor that is no matrix, {key}")
        return (*shape[:-2], shape[-1], shape[-2]) if slot_of(self.model, key).transposed else shape

    def _holds_whole(self, pattern: str | None, entry: Entry) -> bool:
        return pattern is None or (entry.name == entry.prefix and self.names.only_transposes(pattern))

    def _whole(self, key: str, entry: Entry) -> list[Source]:
        *experts, rows, cols = self._shape(key)
        transposed = slot_of(self.model, key).transposed
        parts = self.reader.experts(entry, self.names.state[key].shape, transposed) if experts else [entry]
        return [Source([part], [self.reader.read(part, rows, cols)]) for part in parts]

    def _converted(self, key: str, members: list[tuple[str, Entry]]) -> Iterator[tuple[str, list[Source]]]:
        """Runs transformers' conversion on the numbers of the rows, which shows where it would put each row."""
        entries = [entry for _, entry in members]
        *experts, rows, _ = self._shape(key)
        self._check_experts(key, members, experts)
        sizes = torch.tensor([self.reader.outputs(entry) for entry in entries])
        if experts:
            for entry, size in zip(entries, sizes.tolist(), strict=True):
                if size != (needed := rows * experts[0] // len(entries)):
                    raise CheckpointError(
                        f"The checkpoint's {entry.name} has {size} outputs, but the model needs {needed}."
                    )
        numbers = torch.arange(int(sizes.sum()))[:, None].split(sizes.tolist())
        refusal = variant_refusal(f"the quantized weight {entries[0].name} in another shape than the model's {key}")
        try:
            results = self.names.convert(key, [(each[0], part) for each, part in zip(members, numbers, strict=True)])
        except (IndexError, RuntimeError, ValueError) as error:
            raise refusal from error
        for name, result in results.items():
            if name not in self.names.state or result.is_floating_point():
                raise refusal
            *shape, cols = self._shape(name)
            if (result := slot_of(self.model, name).oriented(result)).shape != (*shape, 1):
                raise refusal
            yield name, [self._picking(picked, entries, sizes, cols) for picked in result.reshape(-1, shape[-1])]

    def _picking(self, picked: Tensor, entries: list[Entry], sizes: Tensor, cols: int) -> Source:
        ends = sizes.cumsum(0)
        used, place = torch.bucketize(picked, ends, right=True).unique(return_inverse=True)
        rows = picked + (sizes[used].cumsum(0) - ends[used])[place]
        own = [entries[index] for index in used.tolist()]
        matrices = [self.reader.read(entry, size, cols) for entry, size in zip(own, sizes[used].tolist(), strict=True)]
        return Source(own, matrices, None if torch.equal(rows, torch.arange(int(sizes[used].sum()))) else rows)

    def _check_experts(self, key: str, members: list[tuple[str, Entry]], experts: list[int]) -> None:
        """Refuses a gap among the experts. transformers stacks them in order, whatever their numbers."""
        for pattern in self.names.patterns_beside(members[0][0]) if experts else ():
            names = [entry.name for own, entry in members if own == pattern]
            numbers = [int(found[-1]) if (found := re.findall(r"\.(\d{1,9})\.", name)) else -1 for name in names]
            if "*" in pattern and (odd := sorted(set(numbers) ^ set(range(experts[0])))):
                cause = "has no place in the model" if odd[0] in numbers else "is missing or not quantized"
                linear = pattern.replace("*", str(odd[0])).strip(".").removesuffix(".weight")
                raise CheckpointError(f"The checkpoint's expert {linear}, for {key}, {cause}.")
