"""Phi-1.5 and Phi-2."""

from typing import Any

from ..spec import MLP, Attention, Block, Branch, Norm
from .registry import describes


@describes("PhiDecoderLayer", package="transformers")
def phi(layer: Any) -> Block:
    """Attention and MLP read the same normed input and add to the residual together."""
    norm, attn, mlp = Norm.of(layer.input_layernorm), layer.self_attn, layer.mlp
    attention = Attention(
        qkv=(attn.q_proj, attn.k_proj, attn.v_proj),
        out=attn.dense,
        head_dim=attn.head_dim,
        scale=attn.scaling,
        causal=attn.is_causal,
        layer_idx=attn.layer_idx,
        q_norm=Norm.of(attn.q_layernorm) if attn.qk_layernorm else None,
        k_norm=Norm.of(attn.k_layernorm) if attn.qk_layernorm else None,
    )
    return Block(Branch(norm, attention), Branch(norm, MLP(mlp.fc1, mlp.fc2, mlp.activation_fn)), parallel=True)
