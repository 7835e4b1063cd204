"""Checks a saved model before anything reads its tensors, and shapes a model to receive them."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from ..config import LowBitConfig
from ..errors import CheckpointError
from ..formats import FORMATS, Format
from ..nn.convert import has_matrix, install, matrix_shape, obstacle
from ..nn.packed import PackedModule
from ..selection import sharing_groups
from ..weight_reads import weight_reads

PREVIOUS = ".ipex_lowbit_previous"  # Holds the last whole checkpoint while a save replaces its files.


def refuse_ipex_llm(config: Mapping[str, Any]) -> None:
    if low_bit := config.get("bigdl_transformers_low_bit"):
        raise CheckpointError(
            "This folder was saved by ipex-llm, whose packed weights only its own kernels read. Convert the original "
            f"model instead: from_pretrained(original, load_in_low_bit={low_bit!r}).save_low_bit(folder)."
        )


def read_headers(files: Iterable[str]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Each tensor's dtype and shape. safetensors checks them against the size of the file."""
    tensors = {}
    for file in map(str, files):
        if not file.endswith(".safetensors"):
            raise CheckpointError(
                f"{file} is not a safetensors file, and a low-bit checkpoint is never read from a pickle."
            )
        if os.path.isdir(previous := os.path.join(os.path.dirname(file), PREVIOUS)):
            raise CheckpointError(
                f"A save to this folder was cut short. load_low_bit opens the earlier one, from {previous}."
            )
        try:
            with safe_open(file, "pt") as opened:
                for name in opened.keys():  # noqa: SIM118 (not a dict)
                    part = opened.get_slice(name)
                    tensors[name] = part.get_dtype(), tuple(part.get_shape())
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{file} is missing, truncated or damaged: {error}") from error
    return tensors


def saved_name(model: nn.Module, name: str, saved: Any) -> str | None:
    """The name in `saved` that means `name`. A checkpoint opens with or without a head around its base model."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    return next((each for each in (name, prefix + name, name.removeprefix(prefix)) if each in saved), None)


def install_empty(model: nn.Module, config: LowBitConfig, dtype: torch.dtype | None = None) -> None:
    """Packs the modules that the checkpoint lists, around meta tensors of the shapes that it must hold."""
    formats = {name: FORMATS[format] for format, names in config.modules.items() for name in names}
    tie_of = {name: index for index, names in enumerate(config.tied) for name in names}
    reads = weight_reads(model)
    groups: dict[tuple[int, Format, tuple[int, int]], dict[Any, None]] = {}
    for group in sharing_groups(model, loading=True):
        for name, module in group.items():
            if (saved := saved_name(model, name, formats)) is not None and not isinstance(module, PackedModule):
                if (
                    not has_matrix(module)
                    or obstacle(module)
                    or (formats[saved].name == "w8a8" and isinstance(module, nn.Embedding))
                ):
                    raise CheckpointError(
                        f"The checkpoint's {name} is {formats[saved]}, which a {type(module).__name__} cannot be."
                    )
                key = (tie_of.get(f"{saved}.weight", id(group)), formats[saved], matrix_shape(module))
                groups.setdefault(key, {})[module] = None
    for (_, format, shape), members in groups.items():
        modules = [module for module in members if not isinstance(module, PackedModule)]
        if modules:
            byte = torch.int8 if members.keys() & reads.keys() else torch.uint8
            install(
                modules,
                format,
                torch.empty(format.shape(*shape), dtype=byte, device="meta"),
                dtype or modules[0].weight.dtype,
            )


def refuse_misfits(missing: Iterable[str], misshapen: Iterable[tuple[str, Any, Any]]) -> None:
    for name, found, expected in misshapen:
        raise CheckpointError(
            f"The checkpoint's tensor {name} has shape {tuple(found)}, but the model needs {tuple(expected)}."
        )
    if names := sorted(missing):
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        raise CheckpointError(f"The checkpoint is missing the tensor {', '.join(names[:5])}{more}.")


def refuse_wrong_dtypes(config: LowBitConfig, headers: dict[str, tuple[str, tuple[int, ...]]]) -> None:
    """A loader would cast them, and so turn them into noise without a word."""
    for names in config.modules.values():
        for key in (f"{name}.weight".lstrip(".") for name in names):
            if key in headers and headers[key][0] not in ("U8", "I8"):
                raise CheckpointError(
                    f"The checkpoint's tensor {key} should be packed bytes, but is {headers[key][0]}."
                )
