"""Builds a model on the meta device and compares it with its checkpoint, before any memory is spent on it."""

import math
import re
import reprlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

from ..errors import CheckpointError
from ..transformers_internals import no_init_weights
from .config_file import settings
from .folder import Headers, ModelFolder
from .foreign import refuse_integer_matrix, refuse_packed_tensors

# Buffers such as masks and position tables may take this much, or as much as the weights if that is more.
MAX_BUFFER_BYTES = 1 << 30
MAX_NEW_WEIGHTS = 1 << 26  # A model may have this many weights beyond twice the checkpoint's, as for a new head.
_IGNORED_ARGUMENTS = ("dtype", "torch_dtype", "quantization_config", "distributed_config", "tp_size", "tp_plan")
_LAYER_COUNT = re.compile(r"(layers|n_layer|depth)$")
_NUMBERED_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,9})\.(.+)")
_SIZE = re.compile(r"heads?$|size$|dim$|layers?$|n_embd$|d_model$|positions?(_embeddings)?$")


class _TensorBudget(TorchFunctionMode):
    """Stops a constructor that makes far more tensors than the checkpoint holds, whichever config key causes it."""

    def __init__(self, folder: ModelFolder, headers: Headers | None) -> None:
        super().__init__()
        self.folder, self.made = folder, 0
        self.limit = 1 << 19 if headers is None else 2048 + 4 * len(headers)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.made += func in (torch.empty, torch.zeros, torch.ones)
        if self.made > self.limit:
            raise CheckpointError(
                f"{self.folder.config_path} describes more layers or experts than the checkpoint holds: "
                f"over {self.limit:,} tensors."
            )
        return func(*args, **kwargs or {})


def _cite_settings(folder: ModelFolder, is_suspect: Callable[[str, Any], bool]) -> str:
    found = [f"{name} is {reprlib.repr(value)}" for name, value in settings(folder.config) if is_suspect(name, value)]
    return f" In config.json, {', '.join(list(dict.fromkeys(found))[:4])}." if found else ""


def _cite_sizes(folder: ModelFolder, sizes: Iterable[int]) -> str:
    sizes = set(sizes) - {0, 1}
    return _cite_settings(
        folder, lambda name, value: type(value) is int and value in sizes and not name.endswith("_id")
    )


def _unbuildable(folder: ModelFolder, error: Exception) -> CheckpointError:
    def is_suspect(name: str, value: Any) -> bool:
        odd_size = _SIZE.search(name) and not (type(value) is int and 0 < value < 1 << 24)
        return bool(odd_size) or (isinstance(value, str) and repr(value) in str(error))

    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
    cited = _cite_settings(folder, is_suspect)
    return CheckpointError(f"{folder.config_path} describes no model that can be built as asked.{cited} {cause}")


def _build(auto_class: Any, folder: ModelFolder, headers: Headers | None, arguments: dict[str, Any]) -> Any:
    changes = arguments | {"trust_remote_code": False, "return_unused_kwargs": True}
    config = transformers.AutoConfig.from_pretrained(folder.name, **changes)[0]
    with torch.device("meta"), no_init_weights(), _TensorBudget(folder, headers):
        model = auto_class.from_config(config, trust_remote_code=False)
    model.tie_weights()
    return model


def _check_attention(folder: ModelFolder, model: Any) -> None:
    """Refuses bad layer types and window lengths, which would otherwise fail only once the model runs."""
    if not type(model).__module__.startswith("transformers."):
        return
    config = vars(model.config.get_text_config(decoder=True))
    if not isinstance(kinds := config.get("layer_types"), list | tuple | None):
        raise CheckpointError(f"{folder.config_path}: layer_types is {reprlib.repr(kinds)}, which is not a list.")
    for key, kind in (("sliding_window", "sliding_attention"), ("attention_chunk_size", "chunked_attention")):
        length = config.get(key)
        used = length is not None if kinds is None else kind in kinds and key in config
        if used and model.can_generate() and not (type(length) is int and 0 < length < 1 << 62):
            raise CheckpointError(f"{folder.config_path}: {key} is {reprlib.repr(length)}, which is not a length.")


def _check_buffers(folder: ModelFolder, model: nn.Module, headers: Headers | None) -> None:
    buffers = dict(model.named_buffers())
    stored = sum(math.prod(shape) for _, shape in (headers or {}).values())
    weights = sum(each.nbytes for each in model.parameters()) if headers is None else 4 * stored
    if (size := sum(each.nbytes for each in buffers.values())) > max(MAX_BUFFER_BYTES, weights):
        name = max(buffers, key=lambda each: buffers[each].nbytes)
        raise CheckpointError(
            f"{folder.config_path} asks for {size / 1e9:,.1f} GB of tables, such as {name} of shape "
            f"{tuple(buffers[name].shape)}.{_cite_sizes(folder, buffers[name].shape)}"
        )


def _check_layers(folder: ModelFolder, model: Any, stored: Iterable[str]) -> None:
    """Refuses a checkpoint that lacks layers, which transformers would fill with random numbers."""
    held = {key[: found.end()] for key in stored for found in re.finditer(r"\.\d+\.", key)}
    owners = {key[: found.end()] for key, _ in model.named_parameters() for found in re.finditer(r"\.\d+\.", key)}
    counts = [value for name, value in settings(folder.config) if _LAYER_COUNT.search(name)]
    for name, layers in model.named_modules():
        if isinstance(layers, nn.ModuleList) and len(layers) in counts:
            last = f"{name}.{len(layers) - 1}."
            if f"{name}.0." in held and last in owners and last not in held:
                raise CheckpointError(
                    f"The checkpoint is missing the tensors of {last[:-1]}.{_cite_sizes(folder, [len(layers)])}"
                )


def _lacking_expert(stored: Collection[str]) -> str | None:
    """Describes a gap among experts that are stored one by one, over which transformers would fail to stack them."""
    counts, leaves = dict[str, int](), dict[tuple[str, str], None]()
    for found in filter(None, map(_NUMBERED_EXPERT.fullmatch, stored)):
        owner, number, leaf = found.groups()
        counts[owner], leaves[owner, leaf] = max(counts.get(owner, 0), int(number) + 1), None
    keys = (f"{owner}.{number}.{leaf}" for owner, leaf in leaves for number in range(counts[owner]))
    return next((f"The checkpoint is missing the tensor {key}." for key in keys if key not in stored), None)


def _with_model_names(model: Any, headers: Headers) -> Headers:
    """Adds the model's own names to the headers, so that a checkpoint loads with or without a task head."""
    prefix = f"{model.base_model_prefix}."
    if model.base_model is model:
        return {key.removeprefix(prefix): value for key, value in headers.items()} | headers
    return {prefix + key: value for key, value in headers.items()} | headers


def _compare_weights(folder: ModelFolder, model: Any, headers: Headers, arguments: dict[str, Any]) -> str | None:
    """Raises for weights that are surely wrong. Describes a mismatch that transformers may yet convert."""
    stored, parameters = _with_model_names(model, headers), dict(model.named_parameters())
    own = {key.rpartition(".")[2] for key in model.state_dict()}
    refuse_packed_tensors(folder.name, (key for key in headers if key.rpartition(".")[2] not in own))
    mismatch = None
    for key, parameter in parameters.items():
        if key in stored:
            dtype, shape = stored[key]
            if parameter.ndim > 1 and parameter.is_floating_point():
                refuse_integer_matrix(folder.name, key, dtype)
            if shape != parameter.shape and mismatch is None:
                mismatch = f"The checkpoint's tensor {key} has shape {shape}, but the model needs "
                mismatch += f"{tuple(parameter.shape)}.{_cite_sizes(folder, set(parameter.shape) - set(shape))}"
    resized = any(type(value) is not bool and hasattr(model.config, name) for name, value in arguments.items())
    if resized or arguments.get("ignore_mismatched_sizes"):
        return None  # The caller has asked for a different model from the file's, so transformers decides.
    _check_layers(folder, model, stored)
    held = sum(math.prod(shape) for _, shape in headers.values())
    if (needed := sum(each.numel() for each in parameters.values())) > 2 * held + MAX_NEW_WEIGHTS:
        largest = max(parameters.values(), key=torch.numel)
        raise CheckpointError(
            mismatch
            or f"{folder.config_path} describes {needed:,} weights, and the checkpoint holds {held:,}."
            f"{_cite_sizes(folder, [max(largest.shape)])}"
        )
    return mismatch or _lacking_expert(headers)


def dry_run(
    auto_class: Any, folder: ModelFolder, headers: Headers | None, arguments: dict[str, Any], is_float: bool
) -> tuple[type[Exception], CheckpointError] | None:
    """Raises if the checkpoint is surely wrong, and returns None if nothing seems wrong.

    If it only seems wrong, this returns the exception type that the real load would then raise, and the error to raise
    in its place. So a model that transformers can load is never refused here.
    """
    is_known = folder.config.get("model_type") in transformers.CONFIG_MAPPING
    if folder.config.get("auto_map") and (arguments.get("trust_remote_code") or not is_known):
        return None  # A checkpoint's own code runs once, at the revision that the caller has named.
    arguments = {name: value for name, value in arguments.items() if name not in _IGNORED_ARGUMENTS}
    try:
        model = _build(auto_class, folder, headers, arguments)
    except CheckpointError:
        raise
    except (ImportError, OSError):  # A package or a download is missing, which is no fault of the file.
        return None
    except Exception as error:
        return type(error), _unbuildable(folder, error)
    _check_attention(folder, model)
    _check_buffers(folder, model, headers)
    mismatch = _compare_weights(folder, model, headers, arguments) if is_float and headers is not None else None
    return (RuntimeError, CheckpointError(mismatch)) if mismatch else None
