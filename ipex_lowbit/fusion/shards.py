"""Turns the description of a whole layer into that of this rank's shard of it."""

from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from ..backends.ranks import RankGroup
from ..errors import Unsupported
from ..nn.cuts import Cut, Span
from ..nn.shards import local_linear, shard_of
from ..spec import MLP, Attention, Experts, Layer, Norm, SplitNorms, Sublayer
from ..spec.checks import check_layer
from ..transformers_internals import is_experts

LAYER_SHARD = "_low_bit_layer_shard"  # The attribute in which a layer keeps its `LayerShard`.


class CachedHeads(NamedTuple):
    """The KV heads that this rank keeps at one place in the cache."""

    layer_idx: int
    is_cross: bool
    cut: Cut


class LayerShard(NamedTuple):
    ranks: RankGroup
    name: str
    cached: list[CachedHeads]


def layer_shard(layer: nn.Module) -> LayerShard | None:
    return vars(layer).get(LAYER_SHARD)


def experts_module(layer: nn.Module, op: Experts) -> nn.Module | None:
    return next((part for part in layer.modules() if is_experts(part) and part.down_proj is op.down), None)


def _span(linear: nn.Module, number: int = 0) -> Span:
    shard = shard_of(linear)
    assert shard is not None and shard.cut is not None
    return shard.cut.spans[number]


def _norm_of(span: Span, norm: Norm | None) -> Norm | None:
    return norm and replace(norm, weight=span.view(norm.weight), bias=span.view(norm.bias))


def _local_attention(op: Attention, ranks: RankGroup) -> Attention:
    channels, q_width = _span(op.out), op.heads * op.head_dim
    heads = slice(channels.window.start // op.head_dim, channels.window.stop // op.head_dim)
    sinks = None if op.sinks is None else op.sinks.detach()[heads]
    own = replace(op, qkv=tuple(map(local_linear, op.qkv)), out=local_linear(op.out), sinks=sinks)
    if not norms_span_heads(op):
        return own
    keys = _span(op.qkv[1]) if len(op.qkv) > 1 else _span(op.qkv[0], 1).scaled(1, -q_width)
    norms = SplitNorms(ranks, q_width, op.kv_heads * op.head_dim)
    return replace(own, q_norm=_norm_of(channels, op.q_norm), k_norm=_norm_of(keys, op.k_norm), split_norms=norms)


def norms_span_heads(op: Attention) -> bool:
    return op.qk_norm_scope == "width" and (op.q_norm is not None or op.k_norm is not None)


def _local_sublayer(layer: nn.Module, sublayer: Sublayer[Any], ranks: RankGroup) -> Sublayer[Any]:
    op = sublayer.op
    modules = [experts_module(layer, op)] if isinstance(op, Experts) else sum(op.linear_groups, ())
    are_shards = [each is not None and shard_of(each) is not None for each in modules]
    if not any(are_shards):
        return sublayer
    if not all(are_shards) or not isinstance(op, Attention | MLP | Experts):
        raise Unsupported("its description has changed since it was sharded")
    if isinstance(op, Attention):
        op = _local_attention(op, ranks)
    elif isinstance(op, MLP):
        op = replace(op, up=local_linear(op.up), down=local_linear(op.down), gate=op.gate and local_linear(op.gate))
    return replace(sublayer, op=op, summed_over=ranks)


def local_description(layer: nn.Module, whole: Layer, ranks: RankGroup) -> Layer:
    check_layer(own := Layer([_local_sublayer(layer, each, ranks) for each in whole.sublayers]))
    return own
