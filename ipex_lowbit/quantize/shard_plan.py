"""Decides which part of each layer a rank holds under tensor parallelism.

Q, K, V, gate and up are cut along their outputs, and the projections that read them along their inputs. So a sublayer
needs one sum over ranks.
"""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from torch import nn

from ..errors import Unsupported
from ..formats import BLOCK, Format
from ..formats.base import ceil_div
from ..formats.slicing import column_block
from ..fusion.guards import Guards
from ..fusion.install import fusable_layers, mark_bidirectional
from ..fusion.layer import SharedByLayers
from ..fusion.shards import CachedHeads, experts_module, norms_span_heads
from ..fusion.signature import Signature
from ..introspection import stock_class
from ..nn.cuts import Cut, Span
from ..nn.slots import Slot, slots_of
from ..spec import MLP, Attention, Experts
from ..spec.checks import can_split_norms
from ..spec.projections import features
from .selection import sharing_groups
from .weight_reads import weight_reads


@dataclass
class ShardPlan:
    cuts: dict[Slot, Cut] = field(default_factory=dict)
    layers: dict[str, list[CachedHeads]] = field(default_factory=dict)  # These have at least one cut.
    left_whole: dict[str, str] = field(default_factory=dict)  # This gives the reason for each layer or sublayer.


def share_of(count: int, unit: int, rank: int, size: int) -> Span:
    """Shares out `count` things in whole units. Dummies pad every rank's share to as many units as the largest has."""
    units = ceil_div(count, unit)
    room, first, end = ceil_div(units, size), ceil_div(units * rank, size), ceil_div(units * (rank + 1), size)
    start = min(first, units - room)
    ends = [min(each * unit, count) for each in (start, start + room, first, end)]
    return Span(range(*ends[:2]), range(*ends[2:]))


def _in_a_row(*parts: tuple[Span, int]) -> Cut:
    """Returns the cut of a matrix whose outputs are some parts in a row. Each has its span and its whole size."""
    spans, end = [], 0
    for span, size in parts:
        spans.append(span.scaled(1, end))
        end += size
    return Cut("outputs", end, tuple(spans))


class _Planner:
    def __init__(self, model: nn.Module, rank: int, size: int, formats: Mapping[Slot, Format] | None) -> None:
        self.rank, self.size, self.formats, self.plan = rank, size, formats or {}, ShardPlan()
        self.names, self.reads = {module: name for name, module in model.named_modules()}, weight_reads(model)
        groups = sharing_groups(model, loading=formats is not None)
        self.tied = {slot for group in groups if len(group) > 1 for slot in group.values()}
        self.shared = SharedByLayers()

    def add_layer(self, layer: nn.Module) -> None:
        name = self.names[layer]
        mark_bidirectional(layer)  # The proof needs this, and fusing would do it anyway.
        try:
            description = self.shared.verdicts.require(layer, Guards(layer, self.shared.known_code))[0]
        except Unsupported as why:
            self.plan.left_whole[name] = str(why)
            return
        for op in description.ops:
            modules = [experts_module(layer, op) or layer] if isinstance(op, Experts) else sum(op.linear_groups, ())
            try:
                self._check_modules(modules, isinstance(op, Experts))
                cuts, cached = self._cuts_of(layer, op, modules)
            except Unsupported as why:
                self.plan.left_whole[self._name_of(modules, name)] = str(why)
            else:
                self.plan.cuts |= cuts
                self.plan.layers.setdefault(name, []).extend(cached)

    def _name_of(self, modules: Any, layer_name: str) -> str:
        """Names an op by the module that holds its projections, or by the last of them."""
        levels = zip(*(self.names[each].split(".") for each in modules), strict=False)
        common = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))
        return self.names[modules[-1]] if common == layer_name else common

    def _check_modules(self, modules: Any, are_experts: bool) -> None:
        for module in modules:
            if not (slots_of(module) if are_experts else stock_class(module) is nn.Linear):
                raise Unsupported(f"its weights are in a {type(module).__name__}")
            if module in self.reads:
                raise Unsupported(f"{self.reads[module]} reads its weight")
            if any(slot in self.tied or slot in self.plan.cuts for slot in slots_of(module)):
                raise Unsupported("it shares a weight with another module")

    def _cuts_of(self, layer: nn.Module, op: Any, modules: Any) -> tuple[dict[Slot, Cut], list[CachedHeads]]:
        if isinstance(op, Attention):
            if Signature(layer).takes_bias:
                raise Unsupported("its position bias covers all heads")
            return self._attention(op)
        if isinstance(op, MLP):
            return self._mlp(op), []
        if isinstance(op, Experts):
            return self._experts(op, *slots_of(modules[0])), []
        raise Unsupported(f"a {type(op).__name__} has no sharded form")

    def _block(self, slot: Slot) -> int:
        """Returns how many of a matrix's inputs must stay together."""
        if slot.packed is not None and "input_order" in slot.packed.matrix.scales:
            raise Unsupported("its last projection takes its inputs in an order of its own")
        format = self.formats.get(slot) if slot.packed is None else slot.packed.matrix.format
        return 1 if format is None else column_block(format)

    def _heads(self, op: Attention) -> tuple[Span, Span]:
        """Returns this rank's heads of Q, and those of K and V."""
        block, group, kv_heads = self._block(Slot(op.out)), op.heads // op.kv_heads, op.kv_heads
        sharers, rest = divmod(self.size, kv_heads)
        unit = block // math.gcd(block, op.head_dim)
        if sharers > 1 and not rest and group > unit and group % unit == 0 and not norms_span_heads(op):
            # Several ranks each hold a copy of one KV head, and share out the queries that read it.
            head, place = divmod(self.rank, sharers)
            keys = Span(range(head, head + 1), range(head, head + 1), is_copy=place > 0)
            return share_of(group, unit, place, sharers).scaled(1, head * group), keys
        if kv_heads <= (unit := block // math.gcd(block, group * op.head_dim)):
            cause = f"no run of its heads fills whole blocks of {block} weights"
            raise Unsupported("it has one head" if op.heads == 1 else cause)
        keys = share_of(kv_heads, unit, self.rank, self.size)
        return keys.scaled(group), keys

    def _attention(self, op: Attention) -> tuple[dict[Slot, Cut], list[CachedHeads]]:
        if op.shared_as is not None:
            raise Unsupported("it shares its keys and values with other layers")
        if norms_span_heads(op) and not can_split_norms(op):
            raise Unsupported("its norms across heads are not two RMS norms in self attention")
        (queries, keys), dim, q_dim = self._heads(op), op.head_dim, op.head_dim * (1 + op.gated)
        q, kv = (queries.scaled(q_dim), op.heads * q_dim), (keys.scaled(dim), op.kv_heads * dim)
        outputs = [_in_a_row(q, kv, kv)] if len(op.qkv) == 1 else [_in_a_row(each) for each in (q, kv, kv)]
        cuts = dict(zip(map(Slot, op.qkv), outputs, strict=False))
        cuts[Slot(op.out)] = Cut("inputs", op.heads * dim, (queries.scaled(dim),))
        if op.layer_idx is None:
            return cuts, []
        return cuts, [CachedHeads(op.layer_idx, op.is_cross, _in_a_row((keys, op.kv_heads)))]

    def _channels(self, down: Slot, inner: int) -> Span:
        """Returns this rank's inner channels, which need no dummies. Kernels like whole blocks in any format."""
        block = self._block(down)
        for unit in (math.lcm(block, BLOCK), block):
            if ceil_div(inner, unit) >= self.size:
                own = share_of(inner, unit, self.rank, self.size).own
                return Span(own, own)
        raise Unsupported(f"its {inner} inner channels are fewer than a block of {block} for each rank")

    def _mlp(self, op: MLP) -> dict[Slot, Cut]:
        if op.takes_layer_input:
            raise Unsupported("it is multiplied by the layer's own input")
        inner = features(op.down)[1]
        span = self._channels(Slot(op.down), inner)
        cuts = dict.fromkeys(map(Slot, op.inputs), _in_a_row(*[(span, inner)] * (1 + op.packed_gate)))
        return cuts | {Slot(op.down): Cut("inputs", inner, (span,))}

    def _experts(self, op: Experts, up: Slot, down: Slot) -> dict[Slot, Cut]:
        """Each rank holds a part of every expert, so the work is even whichever experts are chosen."""
        inner = op.shape_of(op.down)[1]
        span = self._channels(down, inner)
        parts = [(span.scaled(2), 2 * inner)] if op.gate == "interleaved" else [(span, inner)] * (1 + bool(op.gate))
        return {up: _in_a_row(*parts), down: Cut("inputs", inner, (span,))}


def plan_shards(model: nn.Module, rank: int, size: int, formats: Mapping[Slot, Format] | None = None) -> ShardPlan:
    """A model that has yet to be loaded comes with the `formats` that its weights will have."""
    planner = _Planner(model, rank, size, formats)
    for layer in dict.fromkeys(fusable_layers(model, planner.shared)):
        planner.add_layer(layer)
    if not planner.plan.cuts:
        reasons = Counter(planner.plan.left_whole.values()).most_common(2)
        cause = "; ".join(reason for reason, _ in reasons) or "none of its layers has a description"
        raise ValueError(f"No part of {type(model).__name__} can be sharded over {size} ranks: {cause}.")
    return planner.plan
