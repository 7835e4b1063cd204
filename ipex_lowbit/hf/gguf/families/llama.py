"""Llama, Mistral and Mixtral, and the tensors and settings that most other families take from them."""

from typing import Any

import numpy as np

from ..keys import Keys, Settings, expert_counts, has_experts, head_size, kv_heads, window
from ..rope import rope_parameters
from .base import Family, Stored, Table

TENSORS: dict[str, str | Stored] = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def mixture(experts: str = "mlp.experts", router: str = "mlp.gate") -> dict[str, str | Stored]:
    joined = Stored(("ffn_gate_up_exps.weight",))
    return {
        router: "ffn_gate_inp",
        f"{experts}.gate_up_proj": Stored(("ffn_gate_exps.weight", "ffn_up_exps.weight"), otherwise=joined),
        f"{experts}.down_proj": "ffn_down_exps.weight",
    }


def paired_heads(config: Any) -> dict[str, str | Stored]:
    """llama.cpp turns neighbouring channels of Q and K together, and transformers the two halves of a head."""

    def halves(rows: np.ndarray) -> np.ndarray:
        return rows.reshape(-1, config.head_dim // 2, 2).swapaxes(1, 2)

    return {f"self_attn.{each}_proj": Stored((f"attn_{each}",), rows=halves) for each in "qk"}


def attention(keys: Keys, among: list[bool] | None = None) -> Settings:
    """Returns the settings of the layers that `among` marks, or of all."""
    heads, size = kv_heads(keys, among), head_size(keys)
    return {"num_key_value_heads": heads, "head_dim": size, "rope_parameters": rope_parameters(keys, size)}


def mlp(keys: Keys) -> Settings:
    return {"intermediate_size": keys.uniform("feed_forward_length")}


def mlp_or_experts(keys: Keys) -> Settings:
    if has_experts(keys):
        return mlp(keys) | dict(zip(("num_local_experts", "num_experts_per_tok"), expert_counts(keys), strict=True))
    return mlp(keys) | ({"mlp_bias": True} if keys.has_biases("ffn_") else {})


def _settings(keys: Keys) -> Settings:
    settings, length = attention(keys) | mlp_or_experts(keys), window(keys)
    if has_experts(keys) or length:
        return settings | {"model_type": "mixtral" if has_experts(keys) else "mistral", "sliding_window": length}
    return settings | {"model_type": "llama"}


def _tensors(config: Any) -> Table:
    return TENSORS | paired_heads(config) | mixture()


LLAMA = Family(_settings, _tensors)
