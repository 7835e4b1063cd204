"""LFM2, in which most layers are a gated short convolution."""

from typing import Any

from ..keys import Keys, Settings
from .base import Family, Table, convolution
from .llama import TENSORS, attention, mlp


def _settings(keys: Keys) -> Settings:
    """A layer without key and value heads is a convolution."""
    attends = [count > 0 for count in keys.per_layer("attention.head_count_kv", least=0)]
    return {
        **attention(keys, attends),
        **mlp(keys),
        "model_type": "lfm2",
        "layer_types": ["full_attention" if each else "conv" for each in attends],
        "norm_eps": keys.number("attention.layer_norm_rms_epsilon", most=1),
        "conv_L_cache": keys.integer("shortconv.l_cache"),
        "conv_bias": keys.has_biases("shortconv."),
        "block_auto_adjust_ff_dim": False,  # The file gives the adjusted width.
    }


def _tensors(config: Any) -> Table:
    return TENSORS | {
        "embedding_norm": "token_embd_norm",  # Despite both names, this is the last norm.
        "operator_norm": "attn_norm",
        "self_attn.out_proj": "attn_output",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "conv.in_proj": "shortconv.in_proj",
        "conv.conv.weight": convolution("shortconv.conv.weight"),
        "conv.conv.bias": "shortconv.conv.bias",
        "conv.out_proj": "shortconv.out_proj",
        "ffn_norm": "ffn_norm",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
    }


LFM2 = Family(_settings, _tensors)
