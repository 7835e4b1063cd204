"""Phi-3, and Phi-4, which has its architecture."""

from typing import Any

from ..keys import Keys, Settings, head_size, kv_heads, window
from ..rope import base, divisors, original_context, rotated_share, scaled
from .base import Family, Table
from .llama import TENSORS, mlp


def _rope(keys: Keys, rotated: int) -> Settings:
    if not any(f"rope_factors_{each}.weight" in keys.file.tensors for each in ("short", "long")):
        if (parameters := scaled(keys))["rope_type"] != "default":
            raise keys.refusal("rope.scaling.factor", "ipex-lowbit does not apply to phi3")
        return parameters
    return base(keys) | {
        "rope_type": "longrope",
        "factor": max(1.0, keys.context / original_context(keys)),
        "attention_factor": keys.number("rope.scaling.attn_factor", 1, least=1e-3, most=1e3),
        **{f"{each}_factor": divisors(keys, f"rope_factors_{each}.weight", rotated) for each in ("short", "long")},
    }


def _settings(keys: Keys) -> Settings:
    size = head_size(keys, partial_rope=True)
    rotated, share = rotated_share(keys, size)
    return mlp(keys) | {
        "model_type": "phi3",
        "num_key_value_heads": kv_heads(keys),
        "head_dim": size,
        "sliding_window": window(keys),
        "original_max_position_embeddings": original_context(keys),
        "rope_parameters": _rope(keys, rotated) | {"partial_rotary_factor": share},
    }


def _tensors(config: Any) -> Table:
    return TENSORS | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}


PHI3 = Family(_settings, _tensors)
