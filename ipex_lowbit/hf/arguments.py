"""Handles the loaders' arguments. ipex-llm's are accepted if they change nothing, and otherwise refused by name."""

from collections.abc import Iterable
from typing import Any

import torch

HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_IGNORED = ("lightweight_bmm", "enable_xetla", "disable_optimize_pre", "mixed_precision")
_REFUSED = {
    "speculative": "use generate(assistant_model=...) or generate(lookahead=N)",
    "imatrix": "use calibration=",
    "embedding_qtype": "use overrides={'embed_tokens': ...}",
    "disk_embedding": "use cpu_embedding=True",
    "pipeline_parallel_stages": "use device_map=",
    "model_hub": "download the model and pass its folder",
    "quantize_kv_cache": "use kv_cache=",
}
_NEUTRAL = {"pipeline_parallel_stages": 1, "model_hub": "huggingface"}
_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
GGUF_DTYPE = torch.bfloat16  # A GGUF file does not say what its model was trained in, and this has the range for all.


def drop_legacy_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    for name, instead in _REFUSED.items():
        if arguments.get(name) not in (None, False, _NEUTRAL.get(name)):
            raise ValueError(f"ipex-llm's argument {name!r} is not supported: {instead}.")
    return {name: value for name, value in arguments.items() if name not in _IGNORED and name not in _REFUSED}


def names_a_gpu(devices: Iterable[Any]) -> bool:
    """Takes the values of a `device_map`, or its one device, or the name of its strategy."""
    has_gpu = torch.xpu.is_available() or torch.cuda.is_available()
    return any(
        str(each).startswith(("xpu", "cuda")) or isinstance(each, int) or (has_gpu and each in _STRATEGIES)
        for each in devices
    )


def default_dtype(devices: Iterable[Any], of_checkpoint: torch.dtype | str = "auto") -> Any:
    """Returns the default dtype of a low-bit model's activations on these devices.

    A GPU takes the checkpoint's own, since a model that was trained in bfloat16 may overflow in float16, as Gemma does.
    """
    return of_checkpoint if names_a_gpu(devices) else torch.float32
