"""Granite, with or without experts."""

from typing import Any

from ..keys import Keys, Settings, has_experts
from ..metadata import ANY
from .base import Family, Table
from .llama import TENSORS, attention, mixture, mlp_or_experts, paired_heads


def _settings(keys: Keys) -> Settings:
    """A scale of 0 stands for the usual one."""
    settings = attention(keys) | mlp_or_experts(keys)
    if not has_experts(keys):  # Granite 4 calls its only MLP a shared expert, whose width the tensors must have anyway.
        keys.integer("expert_shared_feed_forward_length", 0, least=0)
    return settings | {
        "model_type": "granitemoe" if has_experts(keys) else "granite",
        "attention_multiplier": keys.number("attention.scale", 0) or settings["head_dim"] ** -0.5,
        "embedding_multiplier": keys.number("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0) or 1.0,
        "logits_scaling": keys.number("logit_scale", least=1e-9),
    }


def _tensors(config: Any) -> Table:
    return TENSORS | paired_heads(config) | mixture("block_sparse_moe.experts", "block_sparse_moe.router")


# Granite 4 gives the sizes of Mamba layers even if it has none.
_MAMBA = {f"ssm.{name}": ANY for name in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")}
# In this family, `rope.scaling.finetuned` says whether there is RoPE at all.
GRANITE = Family(_settings, _tensors, neutral=_MAMBA | {"rope.scaling.finetuned": (True,)})
