"""InternViT, as transformers has it and as OpenGVLab's remote code has it."""

from typing import Any

from ..spec import MLP, Attention, Block, Branch, Norm
from .registry import describes


def _attention(attn: Any, qkv: tuple[Any, ...], out: Any) -> Attention:
    """The Q and K norms, if any, span all heads."""
    q_norm, k_norm = (Norm.if_any(getattr(attn, name, None)) for name in ("q_norm", "k_norm"))
    head_dim = out.in_features // attn.num_heads
    return Attention(qkv, out, head_dim, attn.scale, causal=False, q_norm=q_norm, k_norm=k_norm, qk_norm_scope="width")


@describes("InternVLVisionLayer", package="transformers")
def internvl(layer: Any) -> Block:
    attn, mlp = layer.attention, layer.mlp
    attention = _attention(attn, (attn.q_proj, attn.k_proj, attn.v_proj), attn.projection_layer)
    return Block(
        attention=Branch(Norm.of(layer.layernorm_before), attention, scale=layer.lambda_1),
        mlp=Branch(Norm.of(layer.layernorm_after), MLP(mlp.fc1, mlp.fc2, mlp.activation_fn), scale=layer.lambda_2),
    )


@describes("InternVisionEncoderLayer")
def intern_vit(layer: Any) -> Block:
    attn, mlp = layer.attn, layer.mlp
    return Block(
        attention=Branch(Norm.of(layer.norm1), _attention(attn, (attn.qkv,), attn.proj), scale=layer.ls1),
        mlp=Branch(Norm.of(layer.norm2), MLP(mlp.fc1, mlp.fc2, mlp.act), scale=layer.ls2),
    )
