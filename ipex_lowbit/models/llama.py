"""Llama, and the families that differ from it by a bias, a window or a Q/K norm."""

from typing import Any

from ..spec import MLP, Attention, Block, Branch, Norm
from .registry import describes


def _window(attn: Any) -> int | None:
    """Reads the window from the config, from which transformers makes the masks. The attention's copy goes stale."""
    kinds = getattr(attn.config, "layer_types", None) if hasattr(attn, "sliding_window") else None
    return attn.config.sliding_window if kinds and kinds[attn.layer_idx] == "sliding_attention" else None


def self_attention(attn: Any, **differences: Any) -> Attention:
    usual: dict[str, Any] = {
        "window": _window(attn),
        "causal": getattr(attn, "is_causal", True),
    }
    qkv = (attn.q_proj, attn.k_proj, attn.v_proj)
    return Attention(qkv, attn.o_proj, attn.head_dim, attn.scaling, layer_idx=attn.layer_idx, **usual | differences)


def qk_norms(attn: Any) -> dict[str, Norm | None]:
    return {"q_norm": Norm.if_any(attn.q_norm), "k_norm": Norm.if_any(attn.k_norm)}


def gated_mlp(mlp: Any, **differences: Any) -> MLP:
    return MLP(up=mlp.up_proj, gate=mlp.gate_proj, down=mlp.down_proj, activation=mlp.act_fn, **differences)


@describes("LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen2_5_VLDecoderLayer", package="transformers")
def llama(layer: Any, **differences: Any) -> Block:
    return Block(
        attention=Branch(Norm.of(layer.input_layernorm), self_attention(layer.self_attn, **differences)),
        mlp=Branch(Norm.of(layer.post_attention_layernorm), gated_mlp(layer.mlp)),
    )


@describes("Qwen3DecoderLayer", "Qwen3VLTextDecoderLayer", package="transformers")
def qwen3(layer: Any) -> Block:
    return llama(layer, **qk_norms(layer.self_attn))


@describes("MistralDecoderLayer", package="transformers")
def mistral(layer: Any) -> Block:
    return llama(layer, window=layer.self_attn.config.sliding_window)
