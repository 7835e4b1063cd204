"""Qwen3.5, its MoE and Qwen3-Next: most layers are a gated delta net, and the others gated attention."""

from typing import Any

from ..spec import GatedDeltaNet, Layer, Norm, Sublayer
from .experts import qwen_feed_forward
from .llama import qk_norms, self_attention
from .registry import describes


def _delta_net(net: Any) -> GatedDeltaNet:
    grouped = hasattr(net, "in_proj_qkvz")
    return GatedDeltaNet(
        inputs=tuple(
            getattr(net, f"in_proj_{each}") for each in (("qkvz", "ba") if grouped else ("qkv", "z", "b", "a"))
        ),
        conv=net.conv1d,
        out=net.out_proj,
        layer_idx=net.layer_idx,
        key_heads=net.num_k_heads,
        key_dim=net.head_k_dim,
        value_dim=net.head_v_dim,
        a_log=net.A_log,
        dt_bias=net.dt_bias,
        norm=Norm("rms", net.norm.weight, eps=net.norm.variance_epsilon),
        grouped=grouped,
    )


@describes("Qwen3_5DecoderLayer", "Qwen3_5MoeDecoderLayer", "Qwen3NextDecoderLayer", package="transformers")
def qwen3_5(layer: Any) -> Layer:
    mixer: Any
    if hasattr(layer, "linear_attn"):
        mixer = _delta_net(layer.linear_attn)
    else:
        mixer = self_attention(layer.self_attn, gated=True, **qk_norms(layer.self_attn))
    return Layer([Sublayer(Norm.of(layer.input_layernorm), mixer), *qwen_feed_forward(layer)])
