"""Finds each parameter's tensors in a file. A tensor that is missing, misshapen or left over is refused."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ...errors import CheckpointError
from ...nn.slots import slot_of
from ...transformers_internals import is_experts
from ..stored import refuse_mismatches
from .families import Family
from .families.base import Stored, Table
from .header import StoredTensor
from .keys import Keys
from .sources import Source

_KEY = re.compile(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+)")
_MERGED = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}
Shape = tuple[int, ...]


@dataclass(frozen=True)
class _Wanted:
    source: Source  # It has no tensors yet.
    shapes: dict[str, Shape]  # These are the tensors that the file should have.


def _meta_model(keys: Keys, config: Any) -> nn.Module:
    try:
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    except (ValueError, RuntimeError) as error:
        raise CheckpointError(f"{keys.file.path} describes a model that transformers refuses: {error}") from error


def _state(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the parameters and saved buffers, and a tied weight only once."""
    saved = model.state_dict().keys()
    yield from model.named_parameters()
    yield from ((key, buffer) for key, buffer in model.named_buffers() if key in saved)


def _look_up(table: Table, key: str, held: dict[str, StoredTensor]) -> Stored | None:
    """Returns the way in which this file holds a parameter, with the tensors' whole names."""
    layer, name = _KEY.findall(key)[0]
    module, _, leaf = name.rpartition(".")
    if (entry := table.get(name, table.get(module))) is None:
        return None
    prefix, suffix = f"blk.{layer}." if layer else "", "" if name in table else f".{leaf}"
    way: Stored | None = Stored((entry,)) if isinstance(entry, str) else entry
    ways = []
    while way is not None:
        ways.append(replace(way, names=tuple(prefix + each + suffix for each in way.names)))
        way = way.otherwise
    return next((each for each in ways if each.names[0] in held), ways[0])


def _wanted(model: nn.Module, key: str, value: Tensor, stored: Stored) -> _Wanted:
    slot = slot_of(model, key)
    transposed, axis = slot.is_stack and slot.transposed, int(is_experts(slot.module))
    shape = tuple((value.mT if transposed else value).shape)
    sizes = stored.sizes or [shape[axis] // len(stored.names)] * len(stored.names)
    shapes = [(*shape[:axis], rows, *shape[axis + 1 :]) for rows in sizes]
    source = Source(stored, (), shape, bool(axis), transposed, isinstance(slot.module, nn.Embedding))
    return _Wanted(source, dict(zip(stored.names, shapes, strict=True)))


def _split_merged(held: dict[str, StoredTensor], shapes: dict[str, Shape], family: Family) -> None:
    """Replaces each tensor that holds several wanted ones by those."""
    merged = _MERGED | dict(family.merged)
    for name, tensor in list(held.items()):
        if name not in shapes and (found := re.fullmatch(r"(blk\.\d+\.)(\w+)(\.\w+)", name)):
            parts = [found[1] + part + found[3] for part in merged.get(found[2], ())]
            if parts and all(part in shapes and part not in held for part in parts):
                sizes = [shapes[part][0] for part in parts]
                expected = (sum(sizes), *shapes[parts[0]][1:])
                refuse_mismatches([], [(name, tensor.shape, expected)] * (tensor.shape != expected))
                held.update(zip(parts, held.pop(name).split(sizes), strict=True))


def _with_unit_axis(tensor: StoredTensor, shape: Shape, axis: int | None) -> StoredTensor:
    fits = axis is not None and tensor.shape == shape[:axis] + shape[axis + 1 :]
    return replace(tensor, shape=shape) if fits else tensor


def match_tensors(keys: Keys, family: Family, config: Any) -> dict[str, Source]:
    """Maps each parameter and saved buffer to its source."""
    model, table, held = _meta_model(keys, config), family.tensors(config), keys.file.weights()
    drafting = tuple(f"blk.{block}." for block in range(keys.layers, keys.blocks))
    for name in [*family.unused(config), *(name for name in held if name.startswith(drafting))]:
        held.pop(name, None)
    wanted, missing, misshapen = dict[str, _Wanted](), [], []
    for key, value in _state(model):
        if stored := _look_up(table, key, held):
            wanted[key] = _wanted(model, key, value, stored)
        else:
            missing.append(key)
    _split_merged(held, {name: shape for each in wanted.values() for name, shape in each.shapes.items()}, family)

    kinds, sources = {name.split(".", 2)[-1] for name in held}, {}
    for key, each in wanted.items():
        tensors = []
        for name, shape in each.shapes.items():
            if name in held:
                tensors.append(tensor := _with_unit_axis(held.pop(name), shape, each.source.stored.unit_axis))
                misshapen += [(key, tensor.shape, shape)] * (tensor.shape != shape)
            elif not key.endswith(".bias") or name.split(".", 2)[-1] in kinds:
                missing.append(f"{key} ({name})")
        sources[key] = replace(each.source, tensors=tuple(tensors))
    refuse_mismatches(missing, misshapen)
    if held:
        raise CheckpointError(
            f"{keys.file.path} holds tensors that {type(model).__name__} has no place for, such as {next(iter(held))}."
        )
    return sources
