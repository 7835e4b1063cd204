"""Granite and Granite MoE: Llama with a factor on each branch."""

from typing import Any

from ..spec import Block, Branch, Norm
from .experts import experts_of, router_of
from .llama import gated_mlp, self_attention
from .registry import describes


def _granite(layer: Any, feed_forward: Any) -> Block:
    factor = layer.residual_multiplier
    return Block(
        attention=Branch(Norm.of(layer.input_layernorm), self_attention(layer.self_attn), multiplier=factor),
        mlp=Branch(Norm.of(layer.post_attention_layernorm), feed_forward, multiplier=factor),
    )


@describes("GraniteDecoderLayer", package="transformers")
def granite(layer: Any) -> Block:
    return _granite(layer, gated_mlp(layer.mlp))


@describes("GraniteMoeDecoderLayer", package="transformers")
def granite_moe(layer: Any) -> Block:
    block = layer.block_sparse_moe
    return _granite(layer, experts_of(block.experts, router_of(block.router)))
