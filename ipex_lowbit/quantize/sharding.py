"""Leaves a loaded model with only this rank's shards."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..backends.ranks import RankGroup
from ..fusion.shards import LAYER_SHARD, LayerShard
from ..nn.convert import install
from ..nn.cuts import Cut
from ..nn.shards import Shard, make_shards
from ..nn.slots import Slot
from .shard_plan import ShardPlan

_LEFT_WHOLE = "_low_bit_left_whole"


def _set(module: nn.Module, leaf: str, values: Tensor) -> None:
    module._parameters[leaf] = nn.Parameter(values.contiguous(), requires_grad=False)


def _cut_weight(slot: Slot, cut: Cut, release: Callable[[Tensor], None]) -> None:
    if slot.oriented(slot.weight).shape[-2 if cut.axis == "outputs" else -1] != cut.whole:
        return  # The load has cut it before it packed it.
    if (packed := slot.packed) is not None:
        install([slot], cut.of_packed(packed, slot.layout))
        release(packed.matrix.data)
    else:
        _set(slot.module, slot.leaf, slot.oriented(cut.of_matrix(slot.oriented(slot.weight))))


def _cut_bias(slot: Slot, cut: Cut, rank: int) -> None:
    """The bias of a projection whose outputs are summed counts once, on rank 0."""
    leaf = f"{slot.leaf}_bias" if slot.is_stack else "bias"
    if (bias := slot.module._parameters.get(leaf)) is not None:
        if cut.axis == "outputs":
            _set(slot.module, leaf, cut.take(bias.detach(), -1))
        elif rank:
            _set(slot.module, leaf, torch.zeros_like(bias))


@torch.inference_mode(False)
def apply_shards(model: nn.Module, plan: ShardPlan, ranks: RankGroup, release: Callable[[Tensor], None]) -> None:
    """The model must be in host memory. `release` gets the bytes of each whole weight once they have been read."""
    for slot, cut in plan.cuts.items():
        _cut_weight(slot, cut, release)
        _cut_bias(slot, cut, ranks.rank)
    make_shards(model, {slot.module: Shard(ranks, None if slot.is_stack else cut) for slot, cut in plan.cuts.items()})
    for name, cached in plan.layers.items():
        vars(model.get_submodule(name))[LAYER_SHARD] = LayerShard(ranks, name, cached)
    vars(model)[_LEFT_WHOLE] = plan.left_whole


def left_whole(model: nn.Module) -> dict[str, str]:
    """Returns the reason for each layer or sublayer that `apply_shards` left whole on every rank."""
    return vars(model).get(_LEFT_WHOLE, {})
