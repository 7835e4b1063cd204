"""Recognises checkpoints that another tool has quantized, and words the refusals of those that are not read."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from transformers.quantizers import AutoHfQuantizer

from ...errors import CheckpointError
from ...quantize.config import METHOD

ADVICE = "Start from the original float model: from_pretrained(original, load_in_low_bit=...)."
# This maps the last part of a tensor's name to the quantizing tools that write it. No float model has these names.
_PACKED_NAMES = {
    **dict.fromkeys(("qweight", "qzeros"), "GPTQ or AWQ"),
    **dict.fromkeys(("weight_packed", "weight_scale"), "compressed-tensors or FP8"),
    **dict.fromkeys(("absmax", "quant_map", "SCB"), "bitsandbytes"),
    **dict.fromkeys(("q_weight", "trellis"), "ExLlama"),
    **dict.fromkeys(("gate_up_proj_blocks", "down_proj_blocks"), "MXFP4"),
    **dict.fromkeys(("scales", "_scale"), "a quantizing tool"),
    "weight_scale_inv": "FP8",
    "W_q": "HQQ",
    "codebooks": "AQLM",
}


def foreign_quantization(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns another tool's quantization settings from a config or one of its sub-configs, or None."""
    for part in (config, *(each for each in config.values() if isinstance(each, dict))):
        if isinstance(found := part.get("quantization_config"), dict) and found.get("quant_method") != METHOD:
            return found
    mlx = config.get("quantization")
    return {"quant_method": "MLX"} if isinstance(mlx, dict) and "bits" in mlx else None


def transformers_reads(quantization: dict[str, Any]) -> bool:
    with contextlib.suppress(TypeError, ValueError):
        return AutoHfQuantizer.supports_quant_method(quantization)
    return False


def foreign_refusal(name: object, quantization: dict[str, Any]) -> CheckpointError:
    older_bitsandbytes = quantization.get("load_in_4bit") or quantization.get("load_in_8bit")
    method = quantization.get("quant_method") or ("bitsandbytes" if older_bitsandbytes else None)
    method = getattr(method, "value", method) or "a method that its quantization_config does not name"
    return CheckpointError(f"{name} is quantized with {method!s:.60}, which ipex-lowbit does not read. {ADVICE}")


def variant_refusal(variant: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint has {variant}, which ipex-lowbit does not read. {ADVICE}")


def refuse_packed_tensors(name: object, unexpected: Iterable[str]) -> None:
    """Refuses tensors that another tool has packed. `unexpected` names those that the model has no place for."""
    for key in sorted(unexpected):
        if tool := _PACKED_NAMES.get(key.rpartition(".")[2]):
            raise CheckpointError(f"{name} holds packed tensors from {tool}, such as {key}. {ADVICE}")


def refuse_integer_matrix(name: object, key: str, dtype: str) -> None:
    """Refuses integers for a tensor that the model holds as floats.

    `dtype` is safetensors' name for the stored type.
    """
    if dtype.startswith(("I", "U")):
        raise CheckpointError(f"{name} is quantized already: its tensor {key} is {dtype}. {ADVICE}")
