"""Gemma 2 and 3."""

from typing import Any

from ..spec import Block, Branch, Norm
from .llama import gated_mlp, qk_norms, self_attention
from .registry import describes


def _gemma(layer: Any, **differences: Any) -> Block:
    """Each branch has a norm on its output too."""
    attention, mlp = self_attention(layer.self_attn, **differences), gated_mlp(layer.mlp)
    return Block(
        attention=Branch(Norm.of(layer.input_layernorm), attention, Norm.of(layer.post_attention_layernorm)),
        mlp=Branch(Norm.of(layer.pre_feedforward_layernorm), mlp, Norm.of(layer.post_feedforward_layernorm)),
    )


@describes("Gemma2DecoderLayer", package="transformers")
def gemma2(layer: Any) -> Block:
    return _gemma(layer, softcap=layer.self_attn.attn_logit_softcapping)


@describes("Gemma3DecoderLayer", package="transformers")
def gemma3(layer: Any) -> Block:
    """Gemma 3's attention has a softcap setting, but never applies it."""
    return _gemma(layer, **qk_norms(layer.self_attn))
