"""The vision towers of Qwen2.5-VL, Qwen3-VL and Qwen3.5, whose tokens are the patches of all images end to end."""

from typing import Any

from ..spec import MLP, Attention, Block, Branch, Norm
from .llama import gated_mlp
from .registry import describes


def _block(layer: Any, mlp: MLP) -> Block:
    attn = layer.attn
    attention = Attention((attn.qkv,), attn.proj, attn.head_dim, attn.scaling, causal=False)
    return Block(Branch(Norm.of(layer.norm1), attention), Branch(Norm.of(layer.norm2), mlp))


@describes("Qwen2_5_VLVisionBlock", package="transformers")
def qwen2_5_vl(layer: Any) -> Block:
    return _block(layer, gated_mlp(layer.mlp))


@describes(
    *(f"{family}VisionBlock" for family in ("Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe")), package="transformers"
)
def qwen3_vl(layer: Any) -> Block:
    return _block(layer, MLP(layer.mlp.linear_fc1, layer.mlp.linear_fc2, layer.mlp.act_fn))
