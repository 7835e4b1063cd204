"""The fused forward of a layer that is sharded over ranks.

The fused and the stock forward make different collectives. So the ranks are polled before each call, and all take the
stock forward if any must.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..backends.ranks import Estimate, RankGroup
from ..backends.step import Step
from ..backends.torch.runner import TorchRunner
from ..errors import AnotherRankFallsBack, Unsupported, WeightsMoved
from ..kv.adopt import half_of
from ..kv.layer import KVLayer
from ..kv.shards import gather_heads, held_heads
from ..nn.cuts import Cut
from ..spec import Layer
from .guards import Guards
from .layer import FusedForward
from .plan import Plan
from .shards import LAYER_SHARD, LayerShard, local_description
from .signature import ENCODER_NAMES, IMAGE_NAMES, Signature, cache_in
from .verdicts import Verdicts


def too_late(why: Unsupported) -> RuntimeError:
    """Returns the error for a reason to fall back that shows only after the ranks have chosen their path."""
    return RuntimeError(f"A sharded model cannot fall back in the middle of a step, and {why}.")


@torch.no_grad()
def _fingerprint(x: Tensor) -> Estimate:
    """One number that tells different hidden states apart."""
    rows = x.flatten(0, -2).float()
    by_row, by_column = (torch.arange(1, size + 1, device=x.device).float().sin() for size in rows.shape)
    value, norm = torch.stack([((rows * by_column).sum(1) * by_row).sum(), rows.norm()]).tolist()
    return Estimate(value, norm * max(1e-4, torch.finfo(x.dtype).eps))


def _sharded_cache_layers(shard: LayerShard, cache: Any) -> Iterator[tuple[KVLayer, Cut]]:
    for index, is_cross, cut in shard.cached:
        half = half_of(cache, is_cross)
        if held_heads(half, index) == cut.size != cut.whole and type(half.layers[index]) is KVLayer:
            yield half.layers[index], cut


def _poll(shard: LayerShard, x: Any, arguments: dict[str, Any], is_ready: bool, step: Step | None = None) -> int | None:
    tensors = (x, arguments.get(ENCODER_NAMES[0]), arguments.get(IMAGE_NAMES[0]))
    sizes = [each.numel() if isinstance(each, Tensor) else None for each in tensors]
    lengths = [layer.cumulative_length for layer, _ in _sharded_cache_layers(shard, cache_in(arguments))]
    # What follows the first layer of a stack is alike on all ranks if its input was.
    is_first = shard.name.endswith(".0") and isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1
    return shard.ranks.poll(
        f"the inputs of {shard.name}",
        (sizes, lengths),
        is_ready,
        step and [each.tokens for each in step.segments],
        _fingerprint(x) if is_first else Estimate(),
    )


def _gathered(ranks: RankGroup, cut: Cut, heads: Tensor) -> Tensor:
    ranks.sum(whole := cut.spread(heads.float(), 1))
    return whole


class ShardedPlan(Plan):
    def __init__(self, layer: nn.Module, guards: Guards, verdicts: Verdicts) -> None:
        self.shard: LayerShard = vars(layer)[LAYER_SHARD]
        super().__init__(layer, guards, verdicts)

    def _own_part(self, layer: nn.Module, description: Layer) -> Layer:
        return local_description(layer, description, self.shard.ranks)

    def cache_views(self, cache: Any, *args: Any, **kwargs: Any) -> list[KVLayer]:
        for index, is_cross, cut in self.shard.cached:
            if held_heads(half_of(cache, is_cross), index) == cut.whole != cut.size:
                raise Unsupported("a stock forward has filled the cache with the heads of all ranks")
        return super().cache_views(cache, *args, **kwargs)

    def _run_step(self, runner: TorchRunner, step: Step | None, x: Tensor, arguments: dict[str, Any]) -> Tensor | None:
        if (unready := _poll(self.shard, x, arguments, True, step)) is not None:
            raise AnotherRankFallsBack(unready)
        try:
            return super()._run_step(runner, step, x, arguments)
        except Unsupported as why:
            raise too_late(why) from why


class ShardedForward(FusedForward):
    plan_class = ShardedPlan

    def _run(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with vars(layer)[LAYER_SHARD].ranks.together():
            return super()._run(layer, args, kwargs)

    def _run_fused(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return super()._run_fused(layer, args, kwargs)
        except WeightsMoved as why:
            raise too_late(why) from why
        except Unsupported as why:
            shard, signature = vars(layer)[LAYER_SHARD], Signature(layer)
            arguments = signature.by_name(args, kwargs)
            if not isinstance(why, AnotherRankFallsBack):
                _poll(shard, args[0] if args else arguments.get(signature.positions[0]), arguments, False)
            for cache_layer, cut in _sharded_cache_layers(shard, cache_in(arguments)):
                gather_heads(cache_layer, partial(_gathered, shard.ranks, cut))
            raise
