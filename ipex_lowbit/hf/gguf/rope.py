"""A GGUF file's RoPE settings, as transformers' `rope_parameters`."""

from typing import Any

from ...errors import CheckpointError
from ..limits import MAX_POSITIONS
from .file import GgufFile
from .tensors import decode

DIVISORS = "rope_freqs.weight"


def _yarn(file: GgufFile, context: int) -> dict[str, Any]:
    metadata, prefix = file.metadata, f"{file.architecture}.rope.scaling"
    length = metadata.integer(f"{prefix}.original_context_length", 0, least=0, most=MAX_POSITIONS) or context
    parameters = {"original_max_position_embeddings": length}
    for name, key in (("attention_factor", "attn_factor"), ("beta_fast", "beta_fast"), ("beta_slow", "beta_slow")):
        if (value := metadata.number(f"{prefix}.yarn_{key}", None, least=1e-3, most=1e3)) is not None:
            parameters[name] = value
    return parameters | ({} if metadata.flag(f"{prefix}.yarn_truncate", True) else {"truncate": False})


def _llama3_scaling(file: GgufFile, head_dim: int, context: int) -> dict[str, Any]:
    """Returns Llama 3's scaling as longrope parameters. GGUF stores a divisor per frequency, as longrope takes it."""
    tensor = file.tensors[DIVISORS]
    divisors = decode(tensor, tensor.read()).tolist() if tensor.shape == (head_dim // 2,) else []
    if not divisors or not all(1e-3 <= each <= 1e9 for each in divisors):
        raise CheckpointError(f"{file.path}: {DIVISORS} is not {head_dim // 2} positive divisors for RoPE.")
    return {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": context,
    }


def rope_parameters(file: GgufFile, head_dim: int, context: int) -> dict[str, Any]:
    """Returns the RoPE settings. As in llama.cpp, a factor without a type is linear, and 0 means no scaling."""
    metadata, prefix = file.metadata, f"{file.architecture}.rope"
    parameters = {"rope_theta": metadata.number(f"{prefix}.freq_base", 1e4, least=2, most=1e30)}
    kind = metadata.text(f"{prefix}.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise metadata.refusal(f"{prefix}.scaling.type", "is a RoPE scaling that ipex-lowbit does not apply")
    factor = 0.0
    for key in (f"{prefix}.scale_linear", f"{prefix}.scaling.factor"):  # The newer key wins.
        if 0 < (factor := metadata.number(key, factor, least=0, most=1e9)) < 1e-3:
            raise metadata.refusal(key, "is too small for a RoPE scaling factor")
    if kind == "yarn":
        parameters |= {"rope_type": "yarn", "factor": factor or 1.0, **_yarn(file, context)}
    elif kind == "linear" and factor not in (0, 1):
        parameters |= {"rope_type": "linear", "factor": factor}
    if DIVISORS not in file.tensors:
        return {"rope_type": "default"} | parameters
    if "rope_type" in parameters:
        raise CheckpointError(f"{file.path} asks for {kind} RoPE scaling on top of {DIVISORS}, which is not applied.")
    return parameters | _llama3_scaling(file, head_dim, context)
