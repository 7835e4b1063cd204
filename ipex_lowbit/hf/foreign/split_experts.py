"""Tools split any stack of experts into linears named `experts.N.gate_proj` and so on. This finds their stacks."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ... import transformers_internals as internals
from ...errors import CheckpointError
from ...nn.slots import Slot, slot_of
from ..mapped import MappedFiles
from .refusals import variant_refusal

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})\.(gate|up|down)_proj\.(weight|bias)")
_STACKS = {"gate": ["gate_up_proj"], "up": ["gate_up_proj", "up_proj"], "down": ["down_proj"]}
Part = TypeVar("Part")


@dataclass(frozen=True)
class SplitStack(Generic[Part]):
    """Holds what a checkpoint has for a stack of weights or biases."""

    slot: Slot
    experts: list[list[Part]]  # Each has a gate and an up projection, or one projection.
    shape: tuple[int, ...]  # Each part has this shape, with its outputs first.
    rows: Tensor | None  # This orders the outputs of an expert's parts laid end to end, unless they stay in order.


class SplitExperts(Generic[Part]):
    def __init__(self, names: internals.CheckpointNames) -> None:
        self._names = names
        self._parts: dict[str, dict[tuple[int, str], Part]] = defaultdict(dict)

    def claim(self, key: str, part: Part) -> bool:
        """Takes the part if `key` names one expert's share of a stack that the model has."""
        if not (found := _ONE_EXPERT.fullmatch(key)):
            return False
        owner, number, role, kind = found.groups()
        for leaf in _STACKS[role]:
            stack = self._names.with_model_prefix(f"{owner}.{leaf}{'_bias' * (kind == 'bias')}")
            if stack in self._names.state:
                if not internals.is_experts(module := slot_of(self._names.model, stack).module):
                    raise variant_refusal(f"one linear for each expert of a {type(module).__name__}")
                self._parts[stack][int(number), role] = part
                return True
        return False

    def stacks(self) -> dict[str, SplitStack[Part]]:
        return {key: self._stack(key, parts) for key, parts in self._parts.items()}

    def _stack(self, key: str, parts: dict[tuple[int, str], Part]) -> SplitStack[Part]:
        slot = slot_of(self._names.model, key)
        count, rows, *cols = slot.oriented(self._names.state[key]).shape
        roles = slot.leaf.partition("_proj")[0].split("_")
        if odd := sorted({(number, role) for number in range(count) for role in roles} ^ parts.keys()):
            name = f"{key.rpartition('.')[0]}.{odd[0][0]}.{odd[0][1]}_proj{'' if cols else '.bias'}"
            cause = "has no place in the model" if odd[0] in parts else "is missing or not quantized"
            raise CheckpointError(f"The checkpoint's expert {name} {cause}.")
        interleaved = len(roles) == 2 and not slot.module.is_concatenated
        order = torch.arange(rows).view(2, -1).T.flatten() if interleaved else None
        experts = [[parts[number, role] for role in roles] for number in range(count)]
        return SplitStack(slot, experts, (rows // len(roles), *cols), order)


def joined_floats(key: str, stack: SplitStack[Any], files: MappedFiles) -> Tensor:
    """Returns the stock parameter from float parts, and releases their pages."""
    parts = [part for expert in stack.experts for part in expert]
    for part in parts:
        if part.shape != stack.shape or not part.is_floating_point() or part.element_size() == 1:
            raise CheckpointError(
                f"The checkpoint has {part.dtype} of shape {tuple(part.shape)} and no scales for an expert of {key}, "
                f"but the model needs floats of shape {stack.shape}."
            )
    whole = torch.cat(parts).unflatten(0, (len(stack.experts), -1))
    for part in parts:
        files.release(part)
    return stack.slot.oriented(whole if stack.rows is None else whole[:, stack.rows]).contiguous()
