"""Gemma 4, with its inputs for each layer, its shared keys and values, and its experts."""

from typing import Any

from ....errors import CheckpointError
from ..keys import (
    Keys,
    Settings,
    expert_counts,
    has_experts,
    head_size,
    kv_heads,
    sliding_layers,
    vocabulary_size,
    windows,
)
from ..rope import DIVISORS, base, divisors
from .base import Family, Table
from .gemma import NORMS
from .llama import TENSORS, mixture

_STILL = 1e29  # A divisor above this stops a pair of channels from turning.


def _proportional_rope(keys: Keys, size: int) -> Settings:
    values = divisors(keys, DIVISORS, size, most=float("inf"))
    turning = values.count(1)
    if not turning or not all(each > _STILL for each in values[turning:]):
        raise CheckpointError(f"{keys.file.path}: {DIVISORS} does more than stop the last frequencies of RoPE.")
    share = 2 * turning / size
    share = share if int(share * size // 2) == turning else (2 * turning + 1) / size
    return base(keys) | {"rope_type": "proportional", "partial_rotary_factor": share}


def _attention(keys: Keys) -> Settings:
    sliding = sliding_layers(keys)
    if sliding[-1] or not any(sliding):
        raise keys.refusal("attention.sliding_window_pattern", "must give a window to some layer, and not to the last")
    full = [not each for each in sliding]
    usual = {"head_dim": head_size(keys, "_swa"), "num_key_value_heads": kv_heads(keys, sliding)}
    of_full = {"head_dim": head_size(keys), "num_key_value_heads": kv_heads(keys, full)}
    first = full.index(True)
    return {
        **usual,
        **windows(keys, sliding),
        "per_layer_config": {layer: dict(of_full) for layer in range(keys.layers) if full[layer]},
        "attention_k_eq_v": keys.has_tensor(first, "attn_k.weight") and not keys.has_tensor(first, "attn_v.weight"),
        "rope_parameters": {
            "full_attention": _proportional_rope(keys, of_full["head_dim"]),
            "sliding_attention": base(keys, "_swa"),
        },
    }


def _feed_forward(keys: Keys, shared: int) -> Settings:
    """The layers that share keys and values may have an MLP of twice the width."""
    widths = keys.per_layer("feed_forward_length")
    if widths not in ([widths[0]] * (keys.layers - shared) + [factor * widths[0]] * shared for factor in (1, 2)):
        raise keys.refusal("feed_forward_length", "differs between layers in a way that ipex-lowbit does not apply")
    settings: Settings = {"intermediate_size": widths[0], "use_double_wide_mlp": widths[-1] != widths[0]}
    if has_experts(keys):
        settings["num_experts"], settings["top_k_experts"] = expert_counts(keys)
        settings |= {"enable_moe_block": True, "moe_intermediate_size": keys.uniform("expert_feed_forward_length")}
    return settings


def _settings(keys: Keys) -> Settings:
    shared = keys.integer("attention.shared_kv_layers", 0, least=0, most=keys.layers - 1)
    return {
        **_attention(keys),
        **_feed_forward(keys, shared),
        "model_type": "gemma4_text",
        "num_kv_shared_layers": shared,
        "hidden_size_per_layer_input": keys.integer("embedding_length_per_layer_input", least=0),
        "vocab_size_per_layer_input": vocabulary_size(keys),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }


def _tensors(config: Any) -> Table:
    return {
        **TENSORS,
        **NORMS,
        **mixture("experts", "router.proj"),
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
    }


def _unused(config: Any) -> list[str]:
    """A layer that takes an earlier layer's keys and values may still have weights for its own."""
    layers = range(config.num_hidden_layers - config.num_kv_shared_layers, config.num_hidden_layers)
    return [f"blk.{layer}.attn_{name}.weight" for layer in layers for name in ("k", "v", "k_norm")]


GEMMA4 = Family(_settings, _tensors, unused=_unused)
