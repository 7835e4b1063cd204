"""Opens a low-bit checkpoint into a model that the caller has built."""

import json
import os
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar

import accelerate
from safetensors import safe_open
from torch import nn
from transformers import GenerationConfig

from ..config import METHOD, LowBitConfig
from ..conversion import check_kv_cache, config_of, finish
from ..errors import CheckpointError
from ..formats import FORMATS
from ..nn.convert import W8A8_BUFFERS, has_matrix, matrix_shape
from . import stored
from .mapped import MappedFiles
from .quantizer import register_with

Model = TypeVar("Model", bound=nn.Module)


def low_memory_init() -> AbstractContextManager[None]:
    """Models built inside this context allocate no parameters. `load_low_bit` then fills them."""
    return accelerate.init_empty_weights(include_buffers=False)


def whole_folder(path: Any) -> Any:
    """The earlier checkpoint, if a save to this folder was killed half way; otherwise `path` itself."""
    previous = os.path.join(path, stored.PREVIOUS) if isinstance(path, str | os.PathLike) else ""
    return previous if os.path.isdir(previous) else path


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is missing or damaged: {error}") from error


def saved_config(model_config: dict[str, Any]) -> LowBitConfig | None:
    stored.refuse_ipex_llm(model_config)
    saved = model_config.get("quantization_config")
    if isinstance(saved, dict) and saved.get("quant_method") == METHOD:
        return LowBitConfig.from_dict(saved)
    return saved.replace() if isinstance(saved, LowBitConfig) else None


def _weight_files(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    names = set(_read_json(index).get("weight_map", {}).values()) if index.exists() else {"model.safetensors"}
    return [str(folder / str(name)) for name in sorted(names)]


def _expected_shapes(model: nn.Module, config: LowBitConfig) -> dict[str, tuple[int, ...]]:
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    formats = {name: format for format, names in config.modules.items() for name in names}
    for name, module in model.named_modules(remove_duplicate=False):
        if (saved := stored.saved_name(model, name, formats)) is not None and has_matrix(module):
            prefix, (rows, cols) = f"{name}." if name else "", matrix_shape(module)
            shapes[f"{prefix}weight"] = FORMATS[formats[saved]].shape(rows, cols)
            if formats[saved] == "w8a8":
                shapes.update({prefix + buffer: (size,) for buffer, size in zip(W8A8_BUFFERS, (cols, 1), strict=True)})
    return shapes


def load_low_bit(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Fills a model, best built under `low_memory_init`, from a folder that `save_low_bit` wrote, and optimizes it."""
    if not isinstance(model, nn.Module) or (config_of(model) and not all(each.is_meta for each in model.parameters())):
        raise ValueError("load_low_bit takes a freshly built torch.nn.Module, and then a folder.")
    path = Path(whole_folder(folder))
    model_config = _read_json(path / "config.json")
    if (config := saved_config(model_config)) is None:
        raise CheckpointError(
            f"{folder} is not a low-bit checkpoint: its config.json has no {METHOD} quantization_config."
        )
    check_kv_cache(model, config)
    files = _weight_files(path)
    headers = stored.read_headers(files)
    stored.refuse_wrong_dtypes(config, headers)
    # Each name that the checkpoint can fill, and the tensor that does.
    sources = {name: name for name in headers}
    for names in config.tied:
        sources = {**{name: held for held in names if held in headers for name in names}, **sources}
    expected = _expected_shapes(model, config)
    keys = {name: sources[saved] for name in expected if (saved := stored.saved_name(model, name, sources))}
    misshapen = [
        (name, headers[key][1], expected[name]) for name, key in keys.items() if headers[key][1] != expected[name]
    ]
    stored.refuse_misfits(expected.keys() - keys.keys(), misshapen)

    tensors = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            mapped = MappedFiles([file])
            tensors.update(
                {key: mapped.copy_out(opened.get_tensor(key)) for key in set(opened.keys()) & set(keys.values())}
            )
    parameters = {key: nn.Parameter(tensor, requires_grad=False) for key, tensor in tensors.items()}
    floats = (tensors[keys[name]] for name, _ in model.named_parameters() if name in keys)
    stored.install_empty(model, config, next((tensor.dtype for tensor in floats if tensor.is_floating_point()), None))
    for name, key in keys.items():
        owner, _, attribute = name.rpartition(".")
        module = model.get_submodule(owner)
        setattr(module, attribute, parameters[key] if attribute in module._parameters else tensors[key])
    if (path / "generation_config.json").exists() and hasattr(model, "generation_config"):
        vars(model)["generation_config"] = GenerationConfig.from_pretrained(path)
    register_with(model, config)
    finish(model.eval(), config)
    return model
