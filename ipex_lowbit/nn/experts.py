"""The experts of a mixture, with packed weights: any class that uses transformers' experts interface."""

import weakref
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import backends
from ..backends.torch.linear import joined, project
from ..formats.matrix import Operand, PackedMatrix
from ..transformers_internals import expert_activation, post_expert_norm
from .packed import HoldsPacked
from .slots import Slot, slots_of
from .state import PackedBytes
from .weight import PackedWeight

# The CPU back end describes a matrix to the native core once, so each expert's part of a stack is kept.
_host_parts: weakref.WeakKeyDictionary[PackedMatrix, dict[int, Operand]] = weakref.WeakKeyDictionary()


def _part(matrix: PackedMatrix, expert: int, outputs: int) -> Operand:
    parts = _host_parts.setdefault(matrix, {}) if matrix.data.is_cpu else {}
    if expert not in parts:
        parts[expert] = Operand(matrix.expert(expert, outputs))
    return parts[expert]


def _project(x: Tensor, part: Operand) -> Tensor:
    """A GPU's own kernels would repack the part at every call, so it is decoded there."""
    return backends.linear(part, x) if x.is_cpu else project((part,), x)


class _ProjectWithGradient(torch.autograd.Function):
    """Decodes the expert again for the backward pass, so that the graph holds no float weights."""

    @staticmethod
    def forward(x: Tensor, part: Operand) -> Tensor:
        return _project(x, part)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Operand], output: Tensor) -> None:
        ctx.part = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ ctx.part.dequantized().to(gradient.dtype), None


def _multiply(slot: Slot, weight: Tensor, x: Tensor, counts: dict[int, int]) -> Tensor:
    """Multiplies rows that are sorted by expert, `counts[expert]` of them by each expert's matrix."""
    groups = zip(counts, x.split(list(counts.values())), strict=True)
    if type(weight) is not PackedWeight or weight.stack is None or weight.transposed != slot.transposed:
        matrices = weight.mT if slot.transposed else weight
        return joined([F.linear(rows, matrices[expert].to(x.dtype)) for expert, rows in groups], 0)
    matrix, outputs = weight.matrix, weight.stack[1]
    if not x.is_floating_point() or x.shape[1] != matrix.cols:
        raise ValueError(f"{slot.leaf} takes floats of shape (..., {matrix.cols}), not {x.dtype} {tuple(x.shape)}.")
    multiply = _ProjectWithGradient.apply if x.requires_grad else _project
    return joined([multiply(rows, _part(matrix, expert, outputs)) for expert, rows in groups], 0)[:, :outputs]


def _weight(slot: Slot) -> Tensor:
    """`torch.func.functional_call` puts a state dict's entries in the weights' place."""
    weight = slot.weight
    return weight.weight if isinstance(weight, PackedBytes) else weight


class Visits(NamedTuple):
    """Holds a row for each choice of an expert by a token, sorted by expert."""

    rows: Tensor
    experts: Tensor
    choices: Tensor  # This is each row's place among all the choices of all the tokens.
    counts: dict[int, int]


def _linear(slot: Slot, visits: Visits) -> Tensor:
    y = _multiply(slot, _weight(slot), visits.rows, visits.counts)
    return y + getattr(slot.module, f"{slot.leaf}_bias")[visits.experts].to(y.dtype) if slot.module.has_bias else y


def inner_activations(module: Any, hidden_states: Tensor, top_k_index: Tensor) -> Visits | None:
    """Returns the inputs of the experts' last projections, or None if no token chooses an expert."""
    up = slots_of(module)[0]
    experts, choices = top_k_index.reshape(-1).sort(stable=True)
    is_real = (experts >= 0) & (experts < len(_weight(up)))  # Any other id is a sentinel, which stands for no expert.
    experts, choices = experts[is_real], choices[is_real]
    if not len(experts):
        return None
    counts = dict(torch.stack(experts.long().unique_consecutive(return_counts=True), 1).tolist())
    visits = Visits(hidden_states[choices // top_k_index.shape[1]], experts, choices, counts)
    return visits._replace(rows=expert_activation(module, _linear(up, visits)))


class PackedExperts(HoldsPacked):
    """Groups a step's tokens by expert, so that it reads each chosen expert once and the others not at all."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or hidden_states.is_meta or not self._has_stock_forward():
            return super().forward(hidden_states, top_k_index, top_k_weights)
        slots = slots_of(self)
        if not any(type(_weight(each)) is PackedWeight for each in slots):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        if (inner := inner_activations(self, hidden_states, top_k_index)) is None:
            return torch.zeros_like(hidden_states)
        rows = post_expert_norm(self, _linear(slots[1], inner), inner.experts)
        rows = rows * top_k_weights.reshape(-1, 1)[inner.choices]
        # Unlike `index_add_`, this sum is deterministic on a GPU and accumulates in float32.
        by_token = rows.new_zeros(top_k_index.numel(), rows.shape[1]).index_copy_(0, inner.choices, rows)
        return by_token.view(*top_k_index.shape, -1).sum(1).to(hidden_states.dtype)
