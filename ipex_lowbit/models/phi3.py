"""Phi-3: Llama with packed projections."""

from typing import Any

from ..spec import MLP, Attention, Block, Branch, Norm
from .registry import describes


@describes("Phi3DecoderLayer", package="transformers")
def phi3(layer: Any) -> Block:
    attn, mlp = layer.self_attn, layer.mlp
    attention = Attention(
        qkv=(attn.qkv_proj,),
        out=attn.o_proj,
        head_dim=attn.head_dim,
        scale=attn.scaling,
        causal=attn.is_causal,
        layer_idx=attn.layer_idx,
        window=attn.config.sliding_window,
    )
    feed_forward = MLP(mlp.gate_up_proj, mlp.down_proj, mlp.activation_fn, packed_gate=True)
    return Block(
        attention=Branch(Norm.of(layer.input_layernorm), attention),
        mlp=Branch(Norm.of(layer.post_attention_layernorm), feed_forward),
    )
