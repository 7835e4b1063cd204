"""LFM2: most layers are a gated short convolution."""

from typing import Any

import torch.nn.functional as F

from ..spec import MLP, Attention, Layer, Norm, ShortConv, Sublayer
from .registry import describes


def _attention(attn: Any) -> Attention:
    qkv, q_norm, k_norm = (attn.q_proj, attn.k_proj, attn.v_proj), Norm.of(attn.q_layernorm), Norm.of(attn.k_layernorm)
    return Attention(
        qkv, attn.out_proj, attn.head_dim, attn.scaling, attn.is_causal, attn.layer_idx, q_norm=q_norm, k_norm=k_norm
    )


def _short_conv(conv: Any) -> ShortConv:
    return ShortConv((conv.in_proj,), conv.conv, conv.out_proj, conv.layer_idx)


@describes("Lfm2DecoderLayer", package="transformers")
def lfm2(layer: Any) -> Layer:
    mixer, mlp = (
        _attention(layer.self_attn) if layer.is_attention_layer else _short_conv(layer.conv),
        layer.feed_forward,
    )
    return Layer(
        [
            Sublayer(Norm.of(layer.operator_norm), mixer),
            Sublayer(Norm.of(layer.ffn_norm), MLP(mlp.w3, mlp.w2, F.silu, gate=mlp.w1)),
        ]
    )
