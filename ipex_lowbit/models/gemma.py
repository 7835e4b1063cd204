"""Gemma 2 and 3."""

from typing import Any

from .description import Block, Branch, Norm
from .llama import gated_mlp, self_attention
from .registry import describes


@describes("Gemma3DecoderLayer", package="transformers")
def gemma3(layer: Any, softcap: float | None = None) -> Block:
    """Each branch has a norm on its output too. Gemma 3 has a softcap setting, but never applies it."""
    attention, mlp = self_attention(layer.self_attn, softcap=softcap), gated_mlp(layer.mlp)
    return Block(
        attention=Branch(Norm.of(layer.input_layernorm), attention, Norm.of(layer.post_attention_layernorm)),
        mlp=Branch(Norm.of(layer.pre_feedforward_layernorm), mlp, Norm.of(layer.post_feedforward_layernorm)),
    )


@describes("Gemma2DecoderLayer", package="transformers")
def gemma2(layer: Any) -> Block:
    return gemma3(layer, softcap=layer.self_attn.attn_logit_softcapping)
