"""Gemma 2 and 3."""

from typing import Any

from ..keys import Keys, Settings, head_size, kv_heads, sliding_layers, windows
from ..rope import base, scaled
from .base import Family, Table, shifted_norm
from .llama import TENSORS, mlp

NORMS = {
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def _sizes(keys: Keys, layers_of_27b: int) -> Settings:
    """No key gives the scale of the scores. It differs in the 27B models, which llama.cpp knows by their depth."""
    size = head_size(keys)
    return mlp(keys) | {
        "num_key_value_heads": kv_heads(keys),
        "head_dim": size,
        "query_pre_attn_scalar": keys.width // keys.heads if keys.layers == layers_of_27b else size,
    }


def _gemma2(keys: Keys) -> Settings:
    return {
        **_sizes(keys, 46),
        **windows(keys, sliding_layers(keys, 2), 4096),
        "model_type": "gemma2",
        "rope_parameters": scaled(keys),
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50) or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30) or None,
    }


def _gemma3(keys: Keys) -> Settings:
    has_window = keys.integer("attention.sliding_window", 0, least=0) > 0
    return {
        **_sizes(keys, 62),
        **windows(keys, [has_window and each for each in sliding_layers(keys, 6)], 0),
        "model_type": "gemma3_text",
        "rope_parameters": {"full_attention": scaled(keys), "sliding_attention": base(keys, "_swa")},
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }


def _tensors(config: Any) -> Table:
    return TENSORS | {module: shifted_norm(name) for module, name in NORMS.items()}


GEMMA2 = Family(_gemma2, _tensors, attention="eager")  # SDPA would drop the soft cap on the scores.
GEMMA3 = Family(_gemma3, _tensors)
