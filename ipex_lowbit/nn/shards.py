"""Modules that hold one rank's shard of their weights.

Such a module keeps its class and its whole `in_features` and `out_features`, and its forward takes and returns whole
tensors. So the stock code around it needs no change, and hooks see what they would see in one process.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends.ranks import RankGroup
from .bound import Bound, bound_function
from .cuts import Cut

_SHARD = "_low_bit_shard"


class Shard(NamedTuple):
    ranks: RankGroup
    cut: Cut | None  # Experts have none here, since they take and return whole hidden states.


def _summed(ranks: RankGroup, tensor: Tensor) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    ranks.sum(total := tensor.to(dtype, memory_format=torch.contiguous_format, copy=True))
    return total.to(tensor.dtype)


class _SumOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ranks: RankGroup, partial: Tensor) -> Tensor:
        return _summed(ranks, partial)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ranks: RankGroup, x: Tensor) -> Tensor:
        ctx.ranks = ranks
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _summed(ctx.ranks, gradient)


@torch.compiler.disable
def _forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    ranks, cut = vars(module)[_SHARD]

    def own(value: Any) -> Any:
        if isinstance(value, Tensor) and value.requires_grad:
            value = _SumGradients.apply(ranks, value)
        if cut is None or cut.axis == "outputs":
            return value
        if value.shape[-1:] != (cut.whole,):
            raise ValueError(f"{module} takes floats of shape (..., {cut.whole}), not {tuple(value.shape)}.")
        return cut.take(value, -1)

    output = type(module).forward(module, *map(own, args), **{name: own(each) for name, each in kwargs.items()})
    if cut is not None and cut.axis == "outputs":
        if output.shape[-1] != cut.size:
            raise ValueError(f"{module} is sharded, and was given a weight of another shape than this rank's shard.")
        output = cut.spread(output, -1)
    return _SumOutputs.apply(ranks, output)


class _Children(dict[str, Any]):
    """The children of a module, of which those that are shards stay in their places."""

    def __setitem__(self, name: str, module: Any) -> None:
        if (old := self.get(name)) is not None and old is not module and shard_of(old):
            raise ValueError(
                f"{name} is sharded over ranks, so it cannot be wrapped or replaced, as an adapter such as LoRA would. "
                "Merge the adapter into the float model in one process, save that, and load it sharded."
            )
        super().__setitem__(name, module)


def make_shards(model: nn.Module, shards: dict[nn.Module, Shard]) -> None:
    """Takes modules whose weights are cut already."""
    for module, shard in shards.items():
        vars(module).update({_SHARD: shard, "forward": Bound(_forward, module)})
    for parent in model.modules():
        if any(child in shards for child in parent.children()):
            vars(parent)["_modules"] = _Children(parent._modules)


def shard_of(module: Any) -> Shard | None:
    return vars(module).get(_SHARD)


def has_shard_forward(module: nn.Module) -> bool:
    return bound_function(module, "forward") is _forward


def ranks_of(model: nn.Module) -> RankGroup | None:
    """Returns the ranks that hold the rest of a model, if any part of it is sharded."""
    return next((shard.ranks for shard in map(shard_of, model.modules()) if shard), None)


def refuse_if_sharded(model: nn.Module, action: str) -> None:
    if ranks := ranks_of(model):
        raise ValueError(
            f"Cannot {action} a model that is sharded over {ranks.size} ranks, since this process holds only a part of "
            "its weights. Do that in one process, without distributed_config."
        )


def local_linear(module: Any) -> Any:
    """Returns a plain linear of the shard's own shape, on the same parameters."""
    twin, cut = object.__new__(type(module)), vars(module)[_SHARD].cut
    vars(twin).update({name: value for name, value in vars(module).items() if name not in (_SHARD, "forward")})
    vars(twin)["out_features" if cut.axis == "outputs" else "in_features"] = cut.size
    return twin
