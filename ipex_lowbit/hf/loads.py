"""The two ways in which transformers' loader fills a low-bit model: from floats, or from packed bytes."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import transformers_internals as internals
from ..formats.matrix import SCALE_DTYPES
from ..nn.convert import install
from ..nn.cuts import Cut
from ..nn.slots import Slot
from ..quantize.config import LowBitConfig
from ..quantize.packing import pack
from ..quantize.selection import Target, check_patterns, select
from ..quantize.shard_plan import ShardPlan, plan_shards
from ..torch_internals import tree_leaves
from . import stored
from .config_file import read_json
from .foreign import refuse_packed_tensors
from .mapped import MappedFiles


class ReleasingSources(internals.ConversionOps):
    """Wraps a conversion that copies a checkpoint's tensors, as by stacking experts, and then releases their pages."""

    def __init__(self, files: MappedFiles, operation: internals.ConversionOps) -> None:
        self.files, self.operation = files, operation

    def __deepcopy__(self, memo: dict[int, Any]) -> "ReleasingSources":
        return ReleasingSources(self.files, copy.deepcopy(self.operation, memo))

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        sources = tree_leaves(input_dict)
        converted = self.operation.convert(input_dict, *args, **kwargs)
        if not any(map(self.files.holds, tree_leaves(converted))):
            for source in sources:
                self.files.release(source)
        return converted


class FloatLoad(internals.ConversionOps):
    """Packs float weights as transformers loads them. The modules stay stock until every tensor is loaded."""

    def __init__(self, model: nn.Module, config: LowBitConfig, files: MappedFiles, dtype: torch.dtype) -> None:
        check_patterns(model, config)
        if config.static_activations:
            raise ValueError(
                "static_activations needs calibration data: pass both to optimize_model or an AutoModel class."
            )
        self.files, self.dtype_of = files, internals.planned_dtypes(model, dtype)
        self.targets = select(model, config, loading=True).targets
        for target in self.targets:
            target.rotation = config.rotation_of(target.slots)
        self.by_key = {slot.key(name): target for target in self.targets for name, slot in target.slots.items()}
        self.shapes = {key: model.get_parameter(key).shape for key in self.by_key}
        self.layouts = {target.name: target.distinct[0].layout for target in self.targets}
        self.cuts: dict[Slot, Cut] = {}
        self.error: BaseException | None = None
        internals.load_uncast(model, self.by_key)

    def plan_shards(self, model: nn.Module, rank: int, size: int) -> ShardPlan:
        """Has the load pack only this rank's part of each weight."""
        plan = plan_shards(model, rank, size, {slot: each.format for each in self.targets for slot in each.distinct})
        self.cuts = plan.cuts
        for target in self.targets:
            if cut := self.cuts.get(target.distinct[0]):
                self.layouts[target.name] = cut.of_layout(self.layouts[target.name])
        return plan

    def convert(self, input_dict: dict[str, Any], **kwargs: Any) -> dict[str, Tensor]:
        tensors = {key: value[0] if isinstance(value, list) else value for key, value in input_dict.items()}
        try:
            if self.error is None:
                return {
                    key: self._pack(key, tensor) if key in self.by_key else tensor for key, tensor in tensors.items()
                }
        except (ValueError, MemoryError) as error:
            self.error = error  # transformers would bury the error in a report, so `loaded` raises it.
        return {}

    def _pack(self, key: str, tensor: Tensor) -> Tensor:
        target = self.by_key[key]
        if tensor.shape != self.shapes[key]:
            del self.by_key[key]  # transformers refuses it, or reinitialises it under `ignore_mismatched_sizes`.
            return tensor
        matrix = target.distinct[0].oriented(tensor)
        if cut := self.cuts.get(target.distinct[0]):
            matrix = cut.of_matrix(matrix)
        packed = pack(target, matrix, on_packed=lambda expert: self.files.release(tensor[expert]))
        self.files.release(tensor)
        return packed

    def loaded(self, missing: set[str], misshapen: list[tuple[str, Any, Any]], unexpected: set[str]) -> None:
        if self.error:
            raise self.error
        if missing:
            refuse_packed_tensors("The checkpoint", unexpected)
        for target in self.targets:
            self._install(target)

    def _install(self, target: Target) -> None:
        """Installs a target's packed matrix in its modules.

        A weight that the checkpoint lacks, such as a new classifier's, stays float for transformers to initialise.
        """
        loaded = [slot for slot in target.distinct if not slot.weight.is_floating_point()]
        if not loaded:
            return
        weight, layout = loaded[0].weight, self.layouts[target.name]
        dtype = self.dtype_of(target.distinct[0].key(target.name))
        apart = [slot for slot in loaded[1:] if not torch.equal(slot.weight.to(weight.device), weight)]
        for slots in ([each for each in target.distinct if each not in apart], *([each] for each in apart)):
            packed = (slots[0].weight if slots[0] in apart else weight).detach()
            install(slots, layout.weight(target.matrix(layout.cols, packed), dtype))


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


class PackedLoad:
    """Loads packed weights. Until every tensor is loaded, the modules stay stock and hold the raw bytes."""

    def __init__(self, model: Any, config: LowBitConfig, files: list[str], dtype: torch.dtype) -> None:
        self.model, self.files, self.dtype_of = model, files, internals.planned_dtypes(model, dtype)
        self.file_versions = stored.file_versions(files)
        stored.refuse_wrong_dtypes(config, stored.read_headers(files, config))
        self.groups = stored.packed_groups(model, config)
        for group in self.groups:
            for name, (module, leaf) in group.slots.items():
                (_, shape), *scales = group.shapes(name).items()
                setattr(module, leaf, nn.Parameter(torch.empty(shape, dtype=torch.uint8, device="meta"), False))
                for (key, shape), kind in zip(scales, group.scale_shapes, strict=True):
                    module.register_buffer(_leaf(key), torch.empty(shape, dtype=SCALE_DTYPES[kind], device="meta"))

    def loaded(self, missing: set[str], misshapen: list[tuple[str, Any, Any]], unexpected: set[str]) -> None:
        stored.refuse_if_replaced(self.files, self.file_versions)
        stored.refuse_mismatches(self._really_missing(missing), misshapen)
        if unexpected and (path := Path(self.files[0]).with_name("config.json")).exists():
            stored.refuse_unexpected(self.model, read_json(path), unexpected)
        declared = {name for pair in internals.declared_ties(self.model) for name in pair}
        for group in self.groups:
            name, slot = next((name, slot) for name, slot in group.slots.items() if slot.key(name) not in missing)
            leaves = list(map(_leaf, group.shapes(name)))
            tensors = [getattr(slot.module, leaf) for leaf in leaves]
            for module, _ in group.slots.values():
                for leaf in leaves:
                    module._buffers.pop(leaf, None)
            group.install(tensors, self.dtype_of(slot.key(name)))
            # transformers would overwrite a weight that it misses, unless the config tells it of the tie.
            missing -= group.all_shapes.keys() - declared

    def _has_the_saved_class(self) -> bool:
        name = type(self.model).__name__
        return name in (self.model.config.architectures or [name])

    def _really_missing(self, missing: set[str]) -> set[str]:
        """Returns the missing names, except those that a tie will fill and those of a head that was never saved."""
        model, filled = self.model, set[str]()
        ties = list(internals.declared_ties(model))
        packed = [{slot.key(name) for name, slot in group.slots.items()} for group in self.groups]
        declared = [{source, *(target for target, other in ties if other == source)} for _, source in ties]
        all_packed = set().union(*packed)
        for group in (*packed, *(each - all_packed for each in declared)):
            filled |= group if group - missing else set()
        if not self._has_the_saved_class() and model.base_model is not model:
            filled |= {key for key in missing - all_packed if not key.startswith(f"{model.base_model_prefix}.")}
        return missing - filled
