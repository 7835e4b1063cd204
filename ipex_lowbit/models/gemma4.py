"""Gemma 4's text decoder."""

from dataclasses import replace
from typing import Any

from ..spec import MLP, Attention, Layer, Norm, Router, Sublayer
from ..spec.projections import features
from .experts import experts_of
from .llama import gated_mlp
from .registry import describes


def _attention(attn: Any) -> Attention:
    """The last layers borrow the keys and values of the last earlier one of their type."""
    window = attn.config.sliding_window if attn.is_sliding else None
    own = Attention((attn.q_proj,), attn.o_proj, attn.head_dim, attn.scaling, attn.is_causal, attn.layer_idx)
    own = replace(own, window=window if attn.is_causal else None, q_norm=Norm.of(attn.q_norm))
    if attn.is_kv_shared_layer:
        heads = features(attn.q_proj)[0] // attn.head_dim // attn.num_key_value_groups
        return replace(own, layer_idx=None, shared_as=attn.layer_type, borrowed_heads=heads)
    return replace(
        own,
        qkv=(attn.q_proj, attn.k_proj) if attn.v_proj is None else (attn.q_proj, attn.k_proj, attn.v_proj),
        k_norm=Norm.of(attn.k_norm),
        v_norm=Norm.of(attn.v_norm),
        shared_as=attn.layer_type if attn.store_full_length_kv else None,
    )


def _feed_forward(layer: Any) -> list[Sublayer[Any]]:
    before, after = Norm.of(layer.pre_feedforward_layernorm), Norm.of(layer.post_feedforward_layernorm)
    if not layer.enable_moe_block:
        return [Sublayer(before, gated_mlp(layer.mlp), after)]
    module = layer.router
    router = Router(
        module.proj,
        module.config.top_k_experts,
        norm=replace(Norm.of(module.norm), weight=module.scale),
        logit_scale=module.scalar_root_size,
        expert_scales=module.per_expert_scale,
    )
    return [
        Sublayer(before, gated_mlp(layer.mlp), Norm.of(layer.post_feedforward_layernorm_1), joins_next=True),
        Sublayer(
            Norm.of(layer.pre_feedforward_layernorm_2),
            experts_of(layer.experts, router),
            Norm.of(layer.post_feedforward_layernorm_2),
            shares_input=True,
            joint_norm=after,
        ),
    ]


@describes("Gemma4TextDecoderLayer", package="transformers")
def gemma4(layer: Any) -> Layer:
    attention = _attention(layer.self_attn)
    sublayers = [
        Sublayer(Norm.of(layer.input_layernorm), attention, Norm.of(layer.post_attention_layernorm)),
        *_feed_forward(layer),
    ]
    if layer.hidden_size_per_layer_input:
        mlp = MLP(layer.per_layer_input_gate, layer.per_layer_projection, layer.act_fn, takes_layer_input=True)
        sublayers.append(Sublayer(None, mlp, Norm.of(layer.post_per_layer_input_norm)))
    return Layer([*sublayers[:-1], replace(sublayers[-1], sum_scale=layer.layer_scalar)])
