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


def drop_legacy_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    for name, instead in _REFUSED.items():
        if arguments.get(name) not in (None, False, _NEUTRAL.get(name)):
            raise ValueError(f"ipex-llm's argument {name!r} is not supported: {instead}.")
    return {name: value for name, value in arguments.items() if name not in _IGNORED and name not in _REFUSED}


def default_dtype(devices: Iterable[Any]) -> torch.dtype:
    """Returns the default dtype of a low-bit model's activations on these devices."""
    on_gpu = any(str(device).startswith(("xpu", "cuda")) or isinstance(device, int) for device in devices)
    return torch.float16 if on_gpu else torch.float32
