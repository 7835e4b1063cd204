"""Finds a checkpoint's quantization settings, wherever its tool has put them, and picks their reader."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from ...errors import CheckpointError
from ..config_file import read_json
from ..folder import ModelFolder, find_file, open_folder
from .awq import AwqReader
from .compressed_tensors import CompressedTensorsReader
from .fp8 import Fp8Reader
from .gptq import GptqReader
from .mxfp4 import Mxfp4Reader
from .reader import Reader, setting
from .refusals import foreign_quantization, foreign_refusal, variant_refusal

_STANDARD_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# These settings mean that the weights are right only together with code or tensors of the tool's own.
_EXTRAS = ("rotation", "rotation_config", "rotation_configs", "hadamard_config", "spinquant_config", "adapter")


def _auto_round(settings: Mapping[str, Any]) -> Reader:
    """auto-round writes other tools' layouts. Its older releases name the layout in `backend`."""
    layout = setting(settings, "packing_format", str) or setting(settings, "backend", str, "auto_round:auto_gptq")
    if "awq" in layout:
        return AwqReader({key: value for key, value in settings.items() if key != "backend"})
    if "marlin" in layout:
        raise variant_refusal(f"auto-round's packing_format {layout!r:.60}")
    if "gptqmodel" in layout or layout in ("auto_round", "auto_round:exllamav2", "auto_round:tritonv2"):
        return GptqReader({**settings, "checkpoint_format": "gptq_v2"})
    if layout == "auto" or "gptq" in layout:
        return GptqReader({**settings, "checkpoint_format": "gptq"})
    if layout in ("auto_round:fp8", "auto_round:fp8_static"):
        return Fp8Reader(settings)
    raise variant_refusal(f"auto-round's packing_format {layout!r:.60}")


_READERS: dict[str, Callable[[Mapping[str, Any]], Reader]] = {
    "gptq": GptqReader,
    "awq": AwqReader,
    "compressed-tensors": CompressedTensorsReader,
    "fp8": Fp8Reader,
    "fbgemm_fp8": Fp8Reader,
    "mxfp4": Mxfp4Reader,
    **dict.fromkeys(("auto-round", "intel/auto-round"), _auto_round),
}


def _method(settings: Mapping[str, Any]) -> str:
    return str(settings.get("quant_method")).lower()


def has_reader(settings: Mapping[str, Any]) -> bool:
    return _method(settings) in _READERS


def reader_for(name: object, settings: dict[str, Any]) -> Reader:
    if not has_reader(settings):
        raise foreign_refusal(name, settings)
    for extra in _EXTRAS:
        if settings.get(extra):
            raise variant_refusal(f"the setting {extra!r}")
    return _READERS[_method(settings)](settings)


def refuse_if_all_float(folder: ModelFolder, settings: Mapping[str, Any], variant: str | None) -> None:
    headers = folder.headers(variant)
    if headers and all(dtype in ("F16", "BF16", "F32") for dtype, _ in headers.values()):
        raise CheckpointError(
            f"The config of {folder.name} says that it is quantized with {_method(settings)}, but all its tensors are "
            "floats. If it is the original float model, remove quantization_config from its config.json."
        )


def _side_file(folder: ModelFolder) -> dict[str, Any] | None:
    """Reads the settings file of AutoGPTQ, AutoAWQ or ModelOpt. Their older releases put them nowhere else."""
    if path := find_file(folder.name, "quantize_config.json", folder.hub):
        return {"quant_method": "gptq"} | read_json(path)
    if (path := find_file(folder.name, "quant_config.json", folder.hub)) and "w_bit" in (found := read_json(path)):
        return {"quant_method": "awq", "bits": found["w_bit"], "group_size": found.get("q_group_size")} | found
    return {"quant_method": "modelopt"} if find_file(folder.name, "hf_quant_config.json", folder.hub) else None


def quantization_settings(folder: ModelFolder, variant: str | None = None) -> dict[str, Any] | None:
    """Returns the settings of the tool that has quantized the checkpoint, or None if no other tool has."""
    settings = foreign_quantization(folder.config)
    if settings is None and isinstance(older := folder.config.get("compression_config"), dict):
        settings = {"quant_method": "compressed-tensors"} | older
    if folder.config_path is None:
        return settings
    if settings is None:
        headers = folder.headers(variant)  # A float model may have kept the file of the one that it was made from.
        is_packed = headers is None or any(key.endswith((".qweight", ".weight_scale")) for key in headers)
        return _side_file(folder) if is_packed else None
    return (_side_file(folder) or {}) | settings if _method(settings) == "gptq" else settings


def refuse_adapter_of_quantized_base(folder: ModelFolder) -> None:
    """transformers would open the base itself, with its tool's quantizer."""
    path = None if folder.config_path else find_file(folder.name, "adapter_config.json", folder.hub)
    base = path and read_json(path).get("base_model_name_or_path")
    hub = {name: value for name, value in folder.hub.items() if name not in ("revision", "subfolder")}
    if isinstance(base, str) and find_file(base, "config.json", hub) and quantization_settings(open_folder(base, hub)):
        raise CheckpointError(
            f"{folder.name} is an adapter for {base}, which another tool has quantized. Load that with "
            "load_in_low_bit='auto', and then the adapter with the model's load_adapter, or with PEFT."
        )


def unusual_weights_file(folder: ModelFolder, settings: Mapping[str, Any]) -> str | None:
    """Returns the name of the weights' file if transformers would not find it, as with AutoGPTQ's default name."""
    if _method(settings) != "gptq" or folder.config_path is None:
        return None
    directory = folder.config_path.parent
    if any((directory / name).exists() for name in _STANDARD_FILES):
        return None
    default = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size', -1)}g"
    base = os.path.basename(setting(settings, "model_file_base_name", str, default))
    for name in (f"{base}.safetensors", f"{base}.safetensors.index.json"):
        if find_file(folder.name, name, folder.hub):
            return name
    if find_file(folder.name, f"{base}.bin", folder.hub):
        raise CheckpointError(f"transformers opens no file named {base}.bin. Rename it to pytorch_model.bin.")
    files = list(directory.glob("*.safetensors")) if os.path.isdir(folder.name) else []
    return files[0].name if len(files) == 1 else None
