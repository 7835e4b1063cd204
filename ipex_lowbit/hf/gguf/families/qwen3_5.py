"""Qwen3.5, its mixture of experts and Qwen3-Next, in which most layers are a gated delta net."""

from typing import Any

import numpy as np

from ..keys import MAX_HEAD_SIZE, Keys, Settings, head_size, kv_heads
from ..metadata import ANY
from ..rope import check_sections, rotated_share, scaled
from .base import Family, Order, Stored, Table, convolution, shifted_norm
from .llama import TENSORS, mlp
from .qwen import MIXTURE, dense_layers, experts


def _layer_types(keys: Keys) -> list[str]:
    interval = keys.integer("full_attention_interval", 4)
    recurrent = [(layer + 1) % interval for layer in range(keys.layers)]
    if "attention.recurrent_layers" in keys:
        recurrent = keys.per_layer("attention.recurrent_layers", least=0, most=1)
    return ["linear_attention" if each else "full_attention" for each in recurrent]


def _mixers(keys: Keys, model_type: str) -> Settings:
    key_heads, value_heads, inner = (
        keys.integer(f"ssm.{name}") for name in ("group_count", "time_step_rank", "inner_size")
    )
    if value_heads % key_heads or inner % value_heads:
        raise keys.refusal("ssm.time_step_rank", "must be a multiple of ssm.group_count and divide ssm.inner_size")
    check_sections(keys)
    size = head_size(keys, partial_rope=True)
    return {
        "model_type": model_type,
        "layer_types": _layer_types(keys),
        "num_key_value_heads": kv_heads(keys),
        "head_dim": size,
        "rope_parameters": scaled(keys) | {"partial_rotary_factor": rotated_share(keys, size)[1]},
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.integer("ssm.state_size", most=MAX_HEAD_SIZE),
        "linear_value_head_dim": inner // value_heads,
    }


def _shared_tensors(values: Order | None, channels: Order | None) -> dict[str, str | Stored]:
    """`values` orders what has a part for each value head, and `channels` what has queries and keys before those."""
    norms = {"norm": "output_norm", "input_layernorm": "attn_norm", "post_attention_layernorm": "post_attention_norm"}
    norms |= {f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"}
    return {
        **TENSORS,
        **MIXTURE,
        **{module: shifted_norm(name) for module, name in norms.items()},
        "linear_attn.A_log": Stored(("ssm_a",), rows=values, restore=lambda rates: (-rates).log()),
        "linear_attn.dt_bias": Stored(("ssm_dt.bias",), rows=values),
        "linear_attn.conv1d": convolution("ssm_conv1d", channels),
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": Stored(("ssm_out",), columns=values),
    }


def _widths(config: Any) -> tuple[int, int]:
    """Returns the width of a delta net's keys, which is also that of its queries, and the width of its values."""
    return (
        config.linear_num_key_heads * config.linear_key_head_dim,
        config.linear_num_value_heads * config.linear_value_head_dim,
    )


def _qwen3_5_tensors(config: Any) -> Table:
    """In the file, value heads cycle through the key heads. In transformers, those of one key head are neighbours."""
    key_heads, start = config.linear_num_key_heads, 2 * _widths(config)[0]

    def values(numbers: np.ndarray) -> np.ndarray:
        return numbers.reshape(config.linear_num_value_heads // key_heads, key_heads, -1).swapaxes(0, 1).ravel()

    def channels(numbers: np.ndarray) -> np.ndarray:
        return np.concatenate([numbers[:start], values(numbers[start:])])

    return _shared_tensors(values, channels) | {
        "linear_attn.in_proj_qkv": Stored(("attn_qkv",), rows=channels),
        "linear_attn.in_proj_z": Stored(("attn_gate",), rows=values),
        "linear_attn.in_proj_b": Stored(("ssm_beta",), rows=values),
        "linear_attn.in_proj_a": Stored(("ssm_alpha",), rows=values),
    }


def _next_tensors(config: Any) -> Table:
    """The file has all queries, then all keys, values and gates. transformers has the four for each key head."""
    keys, values = _widths(config)

    def by_head(rows: np.ndarray) -> np.ndarray:
        parts = np.split(rows, [keys, 2 * keys, 2 * keys + values])
        return np.hstack([part.reshape(config.linear_num_key_heads, -1) for part in parts])

    inputs = Stored(("attn_qkv", "attn_gate"), (2 * keys + values, values), by_head, otherwise=Stored(("ssm_in",)))
    return _shared_tensors(None, None) | {"linear_attn.in_proj_qkvz": inputs, "linear_attn.in_proj_ba": "ssm_ba"}


_MERGED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
QWEN3_5 = Family(lambda keys: _mixers(keys, "qwen3_5_text") | mlp(keys), _qwen3_5_tensors, _MERGED)
QWEN3_5_MOE = Family(
    lambda keys: _mixers(keys, "qwen3_5_moe_text") | experts(keys, shared=True),
    _qwen3_5_tensors,
    _MERGED,
    neutral={"feed_forward_length": ANY},  # No layer has a plain MLP.
)
QWEN3_NEXT = Family(
    lambda keys: _mixers(keys, "qwen3_next") | dense_layers(keys) | experts(keys, shared=True), _next_tensors
)
