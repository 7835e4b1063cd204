"""Turns a GGUF file's `<architecture>.*` keys into a transformers config. A key that is not applied is refused."""

from typing import Any

import transformers

from ...errors import CheckpointError
from .families import ARCHITECTURES, Family
from .file import GgufFile
from .keys import Keys, common_settings, window
from .metadata import ANY

# Unless a family applies one of these keys, it is accepted with the listed values, which leave the logits unchanged.
_NEUTRAL = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.layer_norm_epsilon": ANY,  # These architectures have only RMS norms.
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (1,),
    "expert_count": (0,),
    "expert_feed_forward_length": (0,),
    "expert_gating_func": (1,),  # This is softmax.
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_feed_forward_length": (0,),
    "expert_used_count": (0,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (1,),
    "pooling_type": ANY,
    "residual_scale": (1,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.finetuned": ANY,
    "rope.scaling.original_context_length": ANY,  # Only YaRN and LongRoPE use it.
    "rope.scaling.yarn_ext_factor": (1, -1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "tensor_data_layout": (b"reference", b"Meta AI original pth"),
    "use_parallel_residual": (False,),
}


def family_of(file: GgufFile) -> Family:
    if (kind := file.metadata.text("general.type", "model")) != "model":
        cause = "is a vision or audio tower, and only language models are read"
        raise file.metadata.refusal("general.type", cause if kind == "mmproj" else "is not a model")
    if file.architecture not in ARCHITECTURES:
        raise CheckpointError(
            f"{file.path} holds a {file.architecture[:50]} model. from_gguf reads {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[file.architecture]


def model_config(keys: Keys, family: Family) -> Any:
    file, settings = keys.file, family.settings(keys)
    settings = common_settings(keys) | settings
    if window(keys) and "sliding_window" not in settings:
        raise keys.refusal("attention.sliding_window", f"ipex-lowbit does not apply to {file.architecture}")
    file.metadata.refuse_unread(f"{file.architecture}.", _NEUTRAL | dict(family.neutral))
    try:
        return transformers.AutoConfig.for_model(**settings, bos_token_id=None, eos_token_id=None, pad_token_id=None)
    except Exception as error:  # transformers' validation has exception classes of its own.
        raise CheckpointError(f"{file.path} describes a model that transformers refuses: {error}") from error
