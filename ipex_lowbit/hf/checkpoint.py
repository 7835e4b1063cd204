"""Opens a low-bit checkpoint into a model that the caller has built."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import accelerate
from safetensors import safe_open
from torch import nn

from ..errors import CheckpointError
from ..quantize.config import METHOD, LowBitConfig, config_of
from ..quantize.packing import check_kv_cache
from . import stored
from .config_file import read_config, read_generation_config, read_index
from .conversion import finish
from .foreign import foreign_quantization, foreign_refusal
from .mapped import MappedFiles
from .quantizer import register_with
from .replacing import PREVIOUS

Model = TypeVar("Model", bound=nn.Module)
_HUB_KERNELS = "USE_HUB_KERNELS"


@contextmanager
def low_memory_init() -> Iterator[None]:
    """Models built inside this context allocate no parameters. `load_low_bit` then fills them."""
    # `from_pretrained` would look for kernels on the Hub, and fail on the meta device.
    earlier = os.environ.get(_HUB_KERNELS)
    os.environ[_HUB_KERNELS] = "NO"
    try:
        with accelerate.init_empty_weights(include_buffers=False):
            yield
    finally:
        os.environ.pop(_HUB_KERNELS, None)
        if earlier is not None:
            os.environ[_HUB_KERNELS] = earlier


def intact_folder(path: Any) -> Any:
    """Returns `path`, or the folder of the earlier checkpoint if a save to `path` was killed half way."""
    previous = os.path.join(path, PREVIOUS) if isinstance(path, str | os.PathLike) else ""
    return previous if os.path.isdir(previous) else path


def saved_config(model_config: dict[str, Any]) -> LowBitConfig | None:
    stored.refuse_ipex_llm(model_config)
    saved = model_config.get("quantization_config")
    if isinstance(saved, dict) and saved.get("quant_method") == METHOD:
        return LowBitConfig.from_dict(saved)
    return saved.replace() if isinstance(saved, LowBitConfig) else None


def _weight_files(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    return list(map(str, read_index(index) if index.exists() else [folder / "model.safetensors"]))


def _expected_shapes(model: nn.Module, groups: list[stored.PackedGroup]) -> dict[str, tuple[int, ...]]:
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict(keep_vars=True).items()}
    for group in groups:
        shapes.update(group.all_shapes)
    return shapes


def _is_empty(model: nn.Module) -> bool:
    """Returns whether the model is yet to be filled. transformers allocates some tensors despite `low_memory_init`."""
    return config_of(model) is None or any(each.is_meta for each in model.parameters())


def load_low_bit(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Fills a model, best built under `low_memory_init`, from a folder that `save_low_bit` wrote, and optimizes it."""
    if not isinstance(model, nn.Module) or not _is_empty(model):
        raise ValueError("load_low_bit takes a freshly built torch.nn.Module, and then a folder.")
    path = Path(intact_folder(folder))
    model_config = read_config(path)
    if (foreign := foreign_quantization(model_config)) is not None:
        raise foreign_refusal(folder, foreign)
    if (config := saved_config(model_config)) is None:
        raise CheckpointError(
            f"{folder} is not a low-bit checkpoint: its config.json has no {METHOD} quantization_config."
        )
    check_kv_cache(model, config)
    generation_config = None
    if (path / "generation_config.json").exists() and hasattr(model, "generation_config"):
        generation_config = read_generation_config(path / "generation_config.json")
    files = _weight_files(path)
    file_versions, headers = stored.file_versions(files), stored.read_headers(files, config)
    stored.refuse_wrong_dtypes(config, headers)
    # `sources` maps each name that the checkpoint can fill to the stored tensor that fills it.
    sources = {name: name for name in headers}
    for names in config.tied:
        sources = {**{name: held for held in names if held in headers for name in names}, **sources}
    groups = stored.packed_groups(model, config)
    expected = _expected_shapes(model, groups)
    keys = {name: sources[saved] for name in expected if (saved := stored.saved_name(model, name, sources))}
    misshapen = [
        (name, headers[key][1], expected[name]) for name, key in keys.items() if headers[key][1] != expected[name]
    ]
    stored.refuse_mismatches(expected.keys() - keys.keys(), misshapen)
    stored.refuse_unexpected(model, model_config, headers.keys() - keys.values())

    tensors = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            mapped = MappedFiles([file])
            tensors.update(
                {key: mapped.copy_out(opened.get_tensor(key)) for key in set(opened.keys()) & set(keys.values())}
            )
    stored.refuse_if_replaced(files, file_versions)
    packed = {key for group in groups for key in group.all_shapes}
    floats = (tensors[keys[name]] for name, _ in model.named_parameters() if name in keys and name not in packed)
    dtype = next((tensor.dtype for tensor in floats if tensor.is_floating_point()), None)
    for group in groups:
        name, slot = next(iter(group.slots.items()))
        group.install([tensors[keys[key]] for key in group.shapes(name)], dtype or slot.weight.dtype)
    parameters = {key: nn.Parameter(tensor, requires_grad=False) for key, tensor in tensors.items()}
    for name, key in keys.items():
        if name not in packed:
            owner, _, attribute = name.rpartition(".")
            module = model.get_submodule(owner)
            if attribute in module._parameters:
                module._parameters[attribute] = parameters[key]  # `low_memory_init` would send an assignment to meta.
            else:
                setattr(module, attribute, tensors[key])
    if generation_config is not None:
        vars(model)["generation_config"] = generation_config
    register_with(model, config)
    finish(model.eval(), config)
    return model
