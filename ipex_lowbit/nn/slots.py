"""The places in which stock modules hold weights that can be packed, and how each weight lies in its matrix."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..formats import PANEL
from ..formats.matrix import PackedMatrix
from ..transformers_internals import Conv1D, is_experts
from .weight import PackedWeight, Stack

STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")


class Layout(NamedTuple):
    """Gives the size of a weight's packed matrix, and how that reads as the stock weight."""

    rows: int
    cols: int
    transposed: bool
    stack: Stack | None
    groups: int | None = None  # This counts a stack's experts if each has an input of its own, as in `down_proj`.

    def weight(self, matrix: PackedMatrix, dtype: torch.dtype) -> PackedWeight:
        return PackedWeight.of(matrix, dtype, self.transposed, self.stack)


class Slot(NamedTuple):
    """Stands for a linear's or an embedding's `weight`, or for one stack of matrices in a module of experts."""

    module: Any
    leaf: str = "weight"

    @property
    def is_stack(self) -> bool:
        return self.leaf in STACK_NAMES and is_experts(self.module)

    @property
    def is_packable(self) -> bool:
        """Returns whether this kind of weight has a packed form."""
        return self.is_stack or (self.leaf == "weight" and has_matrix(self.module))

    @property
    def transposed(self) -> bool:
        """Returns whether the stock weight has its inputs before its outputs, as in GPT-2's Conv1D."""
        return self.module.is_transposed if self.is_stack else isinstance(self.module, Conv1D)

    @property
    def weight(self) -> Any:
        return getattr(self.module, self.leaf)

    @property
    def packed(self) -> PackedWeight | None:
        """Returns the packed weight, or None. A cpu_embedding holds it as a buffer while the model is on a GPU."""
        weight = self.module._parameters.get(self.leaf, self.module._buffers.get(self.leaf))
        return weight if type(weight) is PackedWeight else None

    @property
    def layout(self) -> Layout:
        *experts, outputs, inputs = self.weight.shape
        if self.transposed:
            outputs, inputs = inputs, outputs
        if not experts:
            return Layout(outputs, inputs, self.transposed, None)
        groups = experts[0] if self.leaf == "down_proj" else None
        return Layout(experts[0] * (outputs + -outputs % PANEL), inputs, self.transposed, (experts[0], outputs), groups)

    def oriented(self, weight: Tensor) -> Tensor:
        """Returns a stock weight as [outputs, inputs], or a stack as [experts, outputs, inputs]."""
        return weight.detach().mT if self.transposed else weight.detach()

    def name(self, module_name: str) -> str:
        """Returns the name that options, reports and checkpoints use: the module's, or for a stack the parameter's."""
        return dotted(module_name, self.leaf) if self.is_stack else module_name

    def key(self, name: str, leaf: str | None = None) -> str:
        """Returns the state dict key of the slot called `name`, or of another tensor in its module."""
        return dotted(name.rpartition(".")[0] if self.is_stack else name, leaf or self.leaf)


def dotted(module_name: str, leaf: str) -> str:
    return f"{module_name}.{leaf}" if module_name else leaf


def slot_of(model: nn.Module, key: str) -> Slot:
    """Returns the place of the tensor that has this key in the state dict."""
    owner, _, leaf = key.rpartition(".")
    return Slot(model.get_submodule(owner), leaf)


def has_matrix(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Embedding | Conv1D)


def slots_of(module: Any) -> list[Slot]:
    """Returns a module's own slots. Experts have the stack that takes their input first."""
    if is_experts(module):
        return [Slot(module, "gate_up_proj" if module.has_gate else "up_proj"), Slot(module, "down_proj")]
    return [Slot(module)] if has_matrix(module) else []


def named_slots(model: nn.Module, remove_duplicate: bool = True) -> Iterator[tuple[str, Slot]]:
    for name, module in model.named_modules(remove_duplicate=remove_duplicate):
        for slot in slots_of(module):
            yield slot.name(name), slot


def packed_weights(model: nn.Module, remove_duplicate: bool = True) -> Iterator[tuple[str, PackedWeight]]:
    """Yields each packed weight with the name of its slot."""
    for name, slot in named_slots(model, remove_duplicate):
        if (weight := slot.packed) is not None:
            yield name, weight
