"""Turns a GGUF file's `<architecture>.*` keys into a transformers config. A key that is not applied is refused."""

from dataclasses import dataclass
from typing import Any

import gguf
import transformers

from ...errors import CheckpointError
from ..limits import MAX_HEADS, MAX_LAYERS, MAX_POSITIONS, MAX_VOCABULARY
from .file import GgufFile
from .metadata import ANY
from .rope import rope_parameters

MAX_WIDTH = 1 << 24


@dataclass(frozen=True)
class Architecture:
    tensor_names: gguf.MODEL_ARCH
    model_type: str
    windowed_model_type: str | None = None  # This model type has a sliding window in every layer.
    interleaved_heads: bool = False  # llama.cpp interleaves the two halves of each Q and K head.


ARCHITECTURES = {
    "llama": Architecture(gguf.MODEL_ARCH.LLAMA, "llama", "mistral", interleaved_heads=True),
    "qwen2": Architecture(gguf.MODEL_ARCH.QWEN2, "qwen2"),
    "qwen3": Architecture(gguf.MODEL_ARCH.QWEN3, "qwen3"),
}

# We do not apply these keys. Each is accepted with the listed values, which leave the logits unchanged.
_NEUTRAL = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.layer_norm_epsilon": ANY,  # These architectures have only RMS norms.
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (1,),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "final_logit_softcapping": (0,),
    "logit_scale": (1,),
    "nextn_predict_layers": (0,),
    "pooling_type": ANY,
    "residual_scale": (1,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.finetuned": ANY,
    "rope.scaling.original_context_length": ANY,  # Only YaRN uses it.
    "rope.scaling.yarn_ext_factor": (1, -1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "tensor_data_layout": (b"reference", b"Meta AI original pth"),
    "use_parallel_residual": (False,),
}


def architecture_of(file: GgufFile) -> Architecture:
    if file.metadata.text("general.type", "model") != "model":
        raise file.metadata.refusal("general.type", "is not a model")
    if file.architecture not in ARCHITECTURES:
        raise CheckpointError(
            f"{file.path} holds a {file.architecture[:50]} model. from_gguf reads {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[file.architecture]


def _layer_count(file: GgufFile) -> int:
    key = f"{file.architecture}.block_count"
    count = file.metadata.integer(key, most=MAX_LAYERS)
    held = {name.split(".")[1] for name in file.tensors if name.startswith("blk.")}
    if count != len(held):
        raise file.metadata.refusal(key, f"is not the {len(held)} blocks that the file has tensors for")
    return count


def _vocabulary_size(file: GgufFile) -> int:
    if (embedding := file.tensors.get("token_embd.weight")) is None:
        raise CheckpointError(f"{file.path} is missing the tensor token_embd.weight.")
    key, rows = f"{file.architecture}.vocab_size", embedding.shape[0]
    if rows > MAX_VOCABULARY:
        raise CheckpointError(f"{file.path}: token_embd.weight has {rows:,} rows. The limit is {MAX_VOCABULARY:,}.")
    if file.metadata.integer(key, rows, most=MAX_VOCABULARY) != rows:
        raise file.metadata.refusal(key, f"is not the {rows} rows of token_embd.weight")
    return rows


def _attention_sizes(file: GgufFile, width: int) -> dict[str, int]:
    metadata, prefix = file.metadata, f"{file.architecture}.attention"
    heads = metadata.integer(f"{prefix}.head_count", most=min(width, MAX_HEADS))
    kv_heads = metadata.integer(f"{prefix}.head_count_kv", heads, most=heads)
    if heads % kv_heads:
        raise metadata.refusal(f"{prefix}.head_count_kv", f"does not divide the {heads} heads")
    head_dim = metadata.integer(f"{prefix}.key_length", width // heads, most=1 << 14)
    if head_dim % 2:
        raise CheckpointError(f"{file.path}: head_count and key_length give heads of odd size {head_dim}.")
    for key in (f"{prefix}.value_length", f"{file.architecture}.rope.dimension_count"):
        if metadata.integer(key, head_dim, most=MAX_WIDTH) != head_dim:
            raise metadata.refusal(key, f"is not the size of a key, {head_dim}, as values and RoPE need it to be")
    return {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}


def model_config(file: GgufFile) -> Any:
    architecture, metadata, prefix = architecture_of(file), file.metadata, file.architecture
    width = metadata.integer(f"{prefix}.embedding_length", most=MAX_WIDTH)
    context = metadata.integer(f"{prefix}.context_length", most=MAX_POSITIONS)
    settings: dict[str, Any] = {
        **_attention_sizes(file, width),
        "num_hidden_layers": _layer_count(file),
        "vocab_size": _vocabulary_size(file),
        "hidden_size": width,
        "intermediate_size": metadata.integer(f"{prefix}.feed_forward_length", most=MAX_WIDTH),
        "max_position_embeddings": context,
        "rms_norm_eps": metadata.number(f"{prefix}.attention.layer_norm_rms_epsilon", least=0, most=1),
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }
    settings["rope_parameters"] = rope_parameters(file, settings["head_dim"], context)
    for option, part in (("attention_bias", ".attn_"), ("mlp_bias", ".ffn_")):
        if any(part in name and name.endswith(".bias") for name in file.tensors):
            settings[option] = True

    model_type, key = architecture.model_type, f"{prefix}.attention.sliding_window"
    if 0 < (window := metadata.integer(key, 0, least=0, most=MAX_POSITIONS)) < context:
        if architecture.windowed_model_type is None:
            raise metadata.refusal(key, f"ipex-lowbit does not apply to {prefix}")
        model_type, settings["sliding_window"] = architecture.windowed_model_type, window
    metadata.refuse_unread(f"{prefix}.", _NEUTRAL)
    try:
        return transformers.AutoConfig.for_model(model_type, **settings, bos_token_id=None, eos_token_id=None)
    except Exception as error:  # transformers' validation has exception classes of its own.
        raise CheckpointError(f"{file.path} describes a model that transformers refuses: {error}") from error
