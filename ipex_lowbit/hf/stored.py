"""Checks a saved model before anything reads its tensors, and shapes a model to receive them."""

import json
import os
import warnings
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..errors import CheckpointError
from ..formats import FORMATS, Format
from ..formats.matrix import SCALE_DTYPES, PackedMatrix, scale_shapes
from ..nn.convert import install
from ..nn.slots import STACK_NAMES, Layout, Slot, dotted
from ..nn.state import FORMAT_KEY, entry_keys
from ..quantize.config import LowBitConfig
from ..quantize.selection import sharing_groups
from .replacing import PREVIOUS

_CHECKSUM_KEY = "ipex_lowbit_formats"
_FORMAT_KEYS = {entry_keys("", leaf)[FORMAT_KEY] for leaf in ("weight", *STACK_NAMES)}


def format_checksum(config: LowBitConfig) -> dict[str, str]:
    """Returns file metadata with a checksum of the config's formats, which ties the packed bytes to that config."""
    listed = sorted((format, sorted(names)) for format, names in config.modules.items() if names)
    listed += [("input_order", sorted(config.ordered))] * bool(config.ordered)
    return {_CHECKSUM_KEY: f"{zlib.crc32(json.dumps(listed).encode()):08x}"}


def file_versions(files: Iterable[str]) -> list[Any]:
    """Returns each file's inode and modification time, which change when a save replaces the file."""
    return [
        (stat.st_ino, stat.st_mtime_ns) if os.path.exists(each) and (stat := os.stat(each)) else None for each in files
    ]


def refuse_if_replaced(files: list[str], before: list[Any]) -> None:
    if file_versions(files) != before:
        raise CheckpointError(f"A save replaced the files in {os.path.dirname(files[0])} as they loaded. Load again.")


def refuse_ipex_llm(config: Mapping[str, Any]) -> None:
    if low_bit := config.get("bigdl_transformers_low_bit"):
        raise CheckpointError(
            "This folder was saved by ipex-llm, whose packed weights only its own kernels read. Convert the original "
            f"model instead: from_pretrained(original, load_in_low_bit={low_bit!r}).save_low_bit(folder)."
        )


def read_headers(files: Iterable[str], config: LowBitConfig) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Returns each tensor's dtype and shape. safetensors checks them against the size of the file."""
    tensors = {}
    for file in map(str, files):
        if not file.endswith(".safetensors"):
            raise CheckpointError(
                f"{file} is not a safetensors file, and a low-bit checkpoint is never read from a pickle."
            )
        if os.path.isdir(previous := os.path.join(os.path.dirname(file), PREVIOUS)):
            raise CheckpointError(
                f"A save to this folder is under way or was cut short. load_low_bit opens the earlier one, "
                f"from {previous}."
            )
        try:
            with safe_open(file, "pt") as opened:
                checksum = (opened.metadata() or {}).get(_CHECKSUM_KEY)
                for name in opened.keys():  # noqa: SIM118 (not a dict)
                    part = opened.get_slice(name)
                    tensors[name] = part.get_dtype(), tuple(part.get_shape())
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"{file} is missing, truncated or damaged: {error}") from error
        if checksum not in (None, format_checksum(config)[_CHECKSUM_KEY]):
            raise CheckpointError(f"{file} was saved in other formats than config.json lists: they are from two saves.")
    return tensors


def saved_name(model: nn.Module, name: str, saved: Any) -> str | None:
    """Returns the name under which `saved` holds `name`. A checkpoint loads with or without a task head."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    return next((each for each in (name, prefix + name, name.removeprefix(prefix)) if each in saved), None)


@dataclass
class PackedGroup:
    """Holds the slots that the checkpoint fills with one packed matrix."""

    format: Format
    layout: Layout
    ordered: bool  # The matrix has an `input_order`.
    slots: dict[str, Slot] = field(default_factory=dict)

    @property
    def scale_shapes(self) -> dict[str, tuple[int, ...]]:
        return scale_shapes(self.format, self.layout.cols, self.layout.groups, self.ordered)

    def shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        """Returns the keys and shapes of the tensors that are stored for a slot: its bytes, then any scales."""
        slot, (rows, cols, *_) = self.slots[name], self.layout
        scales = {slot.key(name, entry_keys("", slot.leaf)[each]): shape for each, shape in self.scale_shapes.items()}
        return {slot.key(name): self.format.shape(rows, cols), **scales}

    @property
    def all_shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: shape for name in self.slots for key, shape in self.shapes(name).items()}

    def install(self, tensors: list[Tensor], dtype: torch.dtype) -> None:
        """Takes one slot's tensors, in the order of `shapes`."""
        data, *others = (tensor.detach() for tensor in tensors)
        scales = {name: scale.to(SCALE_DTYPES[name]) for name, scale in zip(self.scale_shapes, others, strict=True)}
        try:
            matrix = PackedMatrix(self.format, self.layout.cols, data, scales)
        except ValueError as error:
            raise CheckpointError(f"The checkpoint's {next(iter(self.slots))} is damaged: {error}") from error
        install(self.slots.values(), self.layout.weight(matrix, dtype))


def packed_groups(model: nn.Module, config: LowBitConfig) -> list[PackedGroup]:
    """Returns the model's slots that the checkpoint lists as packed, grouped by the matrix that they share."""
    formats = {name: FORMATS[format] for format, names in config.modules.items() for name in names}
    tie_of = {name: index for index, names in enumerate(config.tied) for name in names}
    groups: dict[Any, PackedGroup] = {}
    for sharing in sharing_groups(model, loading=True):
        for name, slot in sharing.items():
            if (saved := saved_name(model, name, formats)) is None:
                continue
            format, ordered = formats[saved], saved in config.ordered
            needs_input = format.scales_inputs or ordered
            if (
                not slot.is_packable
                or (needs_input and isinstance(slot.module, nn.Embedding))
                or (slot.is_stack and (ordered or format.name == "w8a8"))
            ):
                raise CheckpointError(
                    f"The checkpoint's {name} is {format}, which a {type(slot.module).__name__} cannot be."
                )
            # A model whose config ties two weights may have been saved with them apart.
            layout, tie = slot.layout, tie_of.get(slot.key(saved), slot)
            groups.setdefault((tie, format, layout), PackedGroup(format, layout, ordered)).slots[name] = slot
    return list(groups.values())


def _abbreviate(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _is_part_of(model: nn.Module, key: str) -> bool:
    """Returns whether a tensor belongs to one of the model's linears or norms, or to a layer past its last."""
    module = model
    for name in key.split(".")[:-1]:
        if (child := module._modules.get(name)) is None:
            return isinstance(module, nn.ModuleList) and name.isdigit()
        module = child
    return not module._modules


def _agrees(saved: Any, actual: Any) -> bool:
    if isinstance(saved, dict):
        return not isinstance(actual, dict) or all(_agrees(each, actual.get(key, each)) for key, each in saved.items())
    return not isinstance(saved, int) or saved == actual


def refuse_unexpected(model: Any, saved_config: Mapping[str, Any], unexpected: Iterable[str]) -> None:
    """Refuses unused tensors from inside the model, since dropping them would change its results.

    Tensors from beside it, such as a value head's, would not, and get only a warning.
    """
    names, kind = (
        sorted(name for name in unexpected if name.rpartition(".")[2] not in _FORMAT_KEYS),
        type(model).__name__,
    )
    if not names or kind not in (saved_config.get("architectures") or [kind]):
        return  # The caller has asked for another head.
    is_as_saved = not isinstance(model, PreTrainedModel) or _agrees(dict(saved_config), model.config.to_dict())
    if is_as_saved and (inside := [name for name in names if _is_part_of(model, name)]):
        raise CheckpointError(
            f"The checkpoint holds {_abbreviate(inside)}, for which {kind} has no place. If the model was changed "
            "before it was saved, build it in the same way and call load_low_bit(model, folder)."
        )
    warnings.warn(f"The checkpoint's {_abbreviate(names)} has no place in {kind}, and is left out.", stacklevel=3)


def refuse_mismatches(missing: Iterable[str], misshapen: Iterable[tuple[str, Any, Any]]) -> None:
    for name, found, expected in misshapen:
        raise CheckpointError(
            f"The checkpoint's tensor {name} has shape {tuple(found)}, but the model needs {tuple(expected)}."
        )
    if names := sorted(missing):
        raise CheckpointError(f"The checkpoint is missing the tensor {_abbreviate(names)}.")


def refuse_wrong_dtypes(config: LowBitConfig, headers: dict[str, tuple[str, tuple[int, ...]]]) -> None:
    """Refuses packed weights that are not stored as bytes. A loader would silently cast them, which gives noise."""
    for names in config.modules.values():
        for key in (*names, *(dotted(name, "weight") for name in names)):
            if key in headers and headers[key][0] not in ("U8", "I8"):
                raise CheckpointError(
                    f"The checkpoint's tensor {key} should be packed bytes, but is {headers[key][0]}."
                )
