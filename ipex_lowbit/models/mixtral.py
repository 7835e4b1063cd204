"""Mixtral and Qwen3-MoE: Mistral and Qwen3 with experts."""

from typing import Any

from ..spec import Layer, Norm, Sublayer
from .experts import qwen_feed_forward
from .llama import qk_norms, self_attention
from .registry import describes


@describes("MixtralDecoderLayer", package="transformers")
def mixtral(layer: Any, **differences: Any) -> Layer:
    window = getattr(layer.self_attn.config, "sliding_window", None)
    attention = self_attention(layer.self_attn, window=window, **differences)
    return Layer([Sublayer(Norm.of(layer.input_layernorm), attention), *qwen_feed_forward(layer)])


@describes("Qwen3MoeDecoderLayer", "Qwen3VLMoeTextDecoderLayer", package="transformers")
def qwen3_moe(layer: Any) -> Layer:
    return mixtral(layer, **qk_norms(layer.self_attn))
