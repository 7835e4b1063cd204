"""Llama 3.2 Vision."""

from typing import Any

from ..spec import MLP, Attention, Block, Branch, Norm
from .llama import gated_mlp, llama, qk_norms, self_attention
from .registry import describes


@describes("MllamaSelfAttentionDecoderLayer", package="transformers")
def text(layer: Any) -> Block:
    return llama(layer, keys_are_polled=True)


@describes("MllamaCrossAttentionDecoderLayer", package="transformers")
def cross(layer: Any) -> Block:
    """Queries come from the text; keys and values from the image, once."""
    attn = layer.cross_attn
    attention = self_attention(attn, source="cross", causal=False, keys_are_polled=True, **qk_norms(attn))
    return Block(
        attention=Branch(Norm.of(layer.input_layernorm), attention, gate=layer.cross_attn_attn_gate),
        mlp=Branch(Norm.of(layer.post_attention_layernorm), gated_mlp(layer.mlp), gate=layer.cross_attn_mlp_gate),
    )


@describes("MllamaVisionEncoderLayer", package="transformers")
def vision(layer: Any) -> Block:
    attn, mlp = layer.self_attn, layer.mlp
    attention = Attention(
        (attn.q_proj, attn.k_proj, attn.v_proj), attn.o_proj, attn.head_dim, attn.scaling, causal=False
    )
    gates = (layer.gate_attn, layer.gate_ffn) if layer.is_gated else (None, None)
    return Block(
        attention=Branch(Norm.of(layer.input_layernorm), attention, gate=gates[0]),
        mlp=Branch(Norm.of(layer.post_attention_layernorm), MLP(mlp.fc1, mlp.fc2, mlp.activation_fn), gate=gates[1]),
    )
