"""gpt-oss."""

from typing import Any

from ..keys import Keys, Settings, expert_counts, sliding_layers, windows
from ..metadata import ANY
from .base import Family, Stored, Table
from .llama import TENSORS, attention

_PUBLISHED_ROPE = {"rope_type": "yarn", "rope_theta": 150_000, "factor": 32, "original_max_position_embeddings": 4096}


def _settings(keys: Keys) -> Settings:
    settings, (count, used) = attention(keys), expert_counts(keys)
    # The published models do not round YaRN's range, and many of their files are older than the key that says so.
    if "rope.scaling.yarn_truncate" not in keys and _PUBLISHED_ROPE.items() <= settings["rope_parameters"].items():
        settings["rope_parameters"]["truncate"] = False
    return {
        **settings,
        **windows(keys, sliding_layers(keys, 2)),
        "model_type": "gpt_oss",
        "intermediate_size": keys.uniform("expert_feed_forward_length"),
        "num_local_experts": count,
        "num_experts_per_tok": used,
    }


def _alternating(leaf: str) -> Stored:
    """transformers has a row of the gate, then a row of the up projection, and so on."""
    return Stored((f"ffn_gate_exps.{leaf}", f"ffn_up_exps.{leaf}"), rows=lambda rows: rows.reshape(2, -1).T)


def _tensors(config: Any) -> Table:
    return TENSORS | {
        "self_attn.sinks": "attn_sinks.weight",
        "post_attention_layernorm": "post_attention_norm",
        "mlp.router": "ffn_gate_inp",
        "mlp.experts.gate_up_proj": _alternating("weight"),
        "mlp.experts.gate_up_proj_bias": _alternating("bias"),
        "mlp.experts.down_proj": "ffn_down_exps.weight",
        "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
    }


GPT_OSS = Family(_settings, _tensors, neutral={"feed_forward_length": ANY})  # No layer has a plain MLP.
