"""Both towers of CLIP, SigLIP and SigLIP2, and the copies of SigLIP's vision tower in Idefics3 and SmolVLM."""

from typing import Any

from ..spec import MLP, Attention, Block, Branch, Norm
from .registry import describes


@describes(
    *(f"{family}EncoderLayer" for family in ("CLIP", "Siglip", "Siglip2", "Idefics3", "SmolVLM")),
    package="transformers",
)
def siglip(layer: Any) -> Block:
    attn, mlp = layer.self_attn, layer.mlp
    attention = Attention(
        (attn.q_proj, attn.k_proj, attn.v_proj), attn.out_proj, attn.head_dim, attn.scale, causal=attn.is_causal
    )
    return Block(
        attention=Branch(Norm.of(layer.layer_norm1), attention),
        mlp=Branch(Norm.of(layer.layer_norm2), MLP(mlp.fc1, mlp.fc2, mlp.activation_fn)),
    )
