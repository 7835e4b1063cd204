"""gpt-oss: attention sinks, and experts that clamp."""

from typing import Any

from ..spec import Block, Branch, ClampedSwiGLU, Norm
from .experts import experts_of, router_of
from .llama import self_attention
from .registry import describes


@describes("GptOssDecoderLayer", package="transformers")
def gpt_oss(layer: Any) -> Block:
    attention = self_attention(layer.self_attn, sinks=layer.self_attn.sinks, angles="pair")
    module = layer.mlp.experts
    experts = experts_of(module, router_of(layer.mlp.router), ClampedSwiGLU(module.limit, module.alpha))
    return Block(
        attention=Branch(Norm.of(layer.input_layernorm), attention),
        mlp=Branch(Norm.of(layer.post_attention_layernorm), experts),
    )
