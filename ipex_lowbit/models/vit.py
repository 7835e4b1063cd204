"""ViT and DINOv2."""

from typing import Any

from ..spec import MLP, Attention, Block, Branch, Norm
from .llama import gated_mlp
from .registry import describes


def _attention(attn: Any) -> Attention:
    return Attention((attn.q_proj, attn.k_proj, attn.v_proj), attn.o_proj, attn.head_dim, attn.scaling, attn.is_causal)


def _mlp(mlp: Any) -> MLP:
    return gated_mlp(mlp) if hasattr(mlp, "gate_proj") else MLP(mlp.fc1, mlp.fc2, mlp.activation_fn)


@describes("ViTLayer", package="transformers")
def vit(layer: Any) -> Block:
    return Block(
        attention=Branch(Norm.of(layer.layernorm_before), _attention(layer.attention)),
        mlp=Branch(Norm.of(layer.layernorm_after), _mlp(layer.mlp)),
    )


@describes("Dinov2Layer", package="transformers")
def dinov2(layer: Any) -> Block:
    return Block(
        attention=Branch(Norm.of(layer.norm1), _attention(layer.attention), scale=layer.layer_scale1.lambda1),
        mlp=Branch(Norm.of(layer.norm2), _mlp(layer.mlp), scale=layer.layer_scale2.lambda1),
    )
