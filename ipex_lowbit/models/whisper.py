"""Both halves of Whisper."""

from typing import Any

from ..spec import MLP, Attention, Layer, Norm, Sublayer
from .registry import describes


def _attention(norm: Any, attn: Any, source: Any = "self") -> Sublayer[Attention]:
    qkv = (attn.q_proj, attn.k_proj, attn.v_proj)
    op = Attention(
        qkv, attn.out_proj, attn.head_dim, attn.scaling, attn.is_causal, attn.layer_idx, source=source, rope=None
    )
    return Sublayer(Norm.of(norm), op)


def _mlp(layer: Any) -> Sublayer[MLP]:
    return Sublayer(Norm.of(layer.final_layer_norm), MLP(layer.fc1, layer.fc2, layer.activation_fn))


@describes("WhisperEncoderLayer", package="transformers")
def encoder(layer: Any) -> Layer:
    return Layer([_attention(layer.self_attn_layer_norm, layer.self_attn), _mlp(layer)])


@describes("WhisperDecoderLayer", package="transformers")
def decoder(layer: Any) -> Layer:
    cross = _attention(layer.encoder_attn_layer_norm, layer.encoder_attn, "cross")
    return Layer([_attention(layer.self_attn_layer_norm, layer.self_attn), cross, _mlp(layer)])
