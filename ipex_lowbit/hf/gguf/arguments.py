"""Applies the arguments of `from_pretrained` to a GGUF file, and refuses by name those that cannot be applied."""

import copy
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

from ...backends.xpu import require_device
from ..arguments import GGUF_DTYPE, HUB_ARGUMENTS, default_dtype
from .file import GgufFile, open_gguf
from .model import GgufModel

# These arguments choose among a folder's files or its code, and a GGUF file leaves no choice.
_NO_EFFECT = ("low_cpu_mem_usage", "trust_remote_code", "use_safetensors", "weights_only", "code_revision")


def _locate(repository: str, hub: dict[str, Any], name: str) -> Path:
    if os.path.isdir(repository):
        return Path(repository, hub.get("subfolder") or "", name)
    return Path(cached_file(repository, name, **hub, _raise_exceptions_for_missing_entries=False) or name)


def find_gguf(repository: Any, name: Any, arguments: dict[str, Any]) -> GgufFile:
    """Opens `name` in a folder or in a repository on the Hub. With no repository, `name` is a path."""
    if repository is None or os.path.isabs(name):
        return open_gguf(os.fspath(name))
    hub = {key: arguments[key] for key in HUB_ARGUMENTS if key in arguments}
    if os.path.isfile(name) and os.path.isdir(repository) and not _locate(repository, hub, name).exists():
        return open_gguf(os.fspath(name))
    return open_gguf(os.fspath(name), partial(_locate, os.fspath(repository), hub))


def _take_common(source: GgufModel, arguments: dict[str, Any], default: torch.dtype) -> torch.dtype:
    """Consumes the arguments that both kinds of load share, and returns the dtype.

    It applies those that change the config, and drops those that have no effect.
    """
    for name in (*HUB_ARGUMENTS, *_NO_EFFECT):
        arguments.pop(name, None)
    for name in ("config", "state_dict", "quantization_config", "calibration"):
        if arguments.pop(name, None) is not None:
            raise ValueError(f"{name} cannot be combined with a GGUF file. Start from the original float model.")
    older, given = arguments.pop("torch_dtype", None), arguments.pop("dtype", None)
    given = given or older or "auto"
    dtype = default if given == "auto" else getattr(torch, given, None) if isinstance(given, str) else given
    if dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
        raise ValueError(f"dtype is float32, float16, bfloat16 or 'auto', not {given!r}.")
    source.change_config({name: arguments.pop(name) for name in list(arguments) if hasattr(source.config, name)})
    return dtype


def _one_device(device_map: Any) -> torch.device:
    if isinstance(device_map, dict) and list(device_map) == [""]:
        device_map = device_map[""]
    if device_map == "auto":
        device_map = "xpu" if torch.xpu.is_available() else "cuda" if torch.cuda.is_available() else "cpu"
    require_device(device_map)
    try:
        return torch.device("cpu" if device_map is None else device_map)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"device_map={device_map!r} does not name one device, as it must for a GGUF file. To use several, "
            "save the model with save_low_bit and load that folder."
        ) from None


def load_float(source: GgufModel, auto_class: Any, args: tuple[Any, ...], arguments: dict[str, Any]) -> Any:
    arguments = dict(arguments)
    dtype = _take_common(source, arguments, torch.get_default_dtype())
    return source.load_float(auto_class, dtype, *args, **arguments)


def load_packed(
    source: GgufModel, auto_class: Any, options: dict[str, Any], bits: int | None, arguments: dict[str, Any]
) -> Any:
    """`bits` is what `load_in_4bit` or `load_in_8bit` asks for. A file of that width keeps its values."""
    if source.code_bits == bits:
        options = {name: value for name, value in options.items() if name != "low_bit"}
    arguments = dict(arguments)
    device = _one_device(arguments.pop("device_map", None))
    dtype = _take_common(source, arguments, default_dtype([device], GGUF_DTYPE))
    attention, generation = arguments.pop("attn_implementation", None), arguments.pop("generation_config", None)
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ValueError(f"The argument {name!r} is not supported for a GGUF file in low bits.")
    model = source.load_packed(auto_class, options, dtype, attention)
    if generation is not None:
        model.generation_config = copy.deepcopy(generation)
    return model if device.type == "cpu" else model.to(device)
