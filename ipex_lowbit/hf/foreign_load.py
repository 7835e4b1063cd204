"""Fills a model from another tool's checkpoint. transformers loads the float tensors, and this the quantized ones."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import transformers_internals as internals
from ..errors import CheckpointError
from ..formats import FORMATS, BlockFormat, Format
from ..nn.convert import install
from ..nn.slots import Slot, named_slots, slot_of
from ..quantize.config import LowBitConfig
from ..quantize.selection import Target, check_patterns, matches, override, select
from . import stored
from .foreign.files import Entry, dtype_name, map_tensors
from .foreign.placement import Placement, Source
from .foreign.reader import ACTIVATION_SCALES, Reader
from .foreign.refusals import ADVICE, refuse_packed_tensors
from .foreign.repacking import choose_format, dequantize, repack, shared_input_order
from .foreign.split_experts import SplitExperts, joined_floats
from .loads import FloatLoad
from .mapped import MappedFiles

_LOSSLESS = {torch.float16: FORMATS["fp16"], torch.bfloat16: FORMATS["bf16"]}


@dataclass(frozen=True)
class Request:
    """Holds what the caller has asked of another tool's checkpoint."""

    reader: Reader
    options: LowBitConfig  # Its `low_bit` is None unless the caller has named a format.
    bits: int | None  # `load_in_4bit` or `load_in_8bit` asks for any format of this width.
    saved_config: dict[str, Any]
    ignore_mismatched_sizes: bool
    key_mapping: dict[str, str] | None


@dataclass(frozen=True)
class _Packed:
    slots: list[Slot]
    sources: list[Source]
    format: BlockFormat
    input_order: Tensor | None


def _keys(target: Target) -> list[str]:
    return [slot.key(name) for name, slot in target.slots.items()]


def _lossless_format(tensors: list[Tensor], files: MappedFiles) -> Format | None:
    """Returns a 16-bit format that holds these values. Some tools save as float32 what they have read in 16 bits."""

    def holds(dtype: torch.dtype, tensor: Tensor) -> bool:
        if tensor.dtype != torch.float32:
            return tensor.dtype == dtype
        fits = all(torch.equal(part.to(dtype).float(), part) for part in tensor.reshape(-1).split(1 << 18))
        files.release(tensor)
        return fits

    fitting = (format for dtype, format in _LOSSLESS.items() if all(holds(dtype, each) for each in tensors))
    return next(fitting, None) if tensors else None


class ForeignLoad:
    """Plans the load from the files' headers and zero points, before any weight is allocated."""

    def __init__(self, model: Any, request: Request, files: list[str]) -> None:
        self.model, self.request, self.files = model, request, MappedFiles(files)
        self.transformers_files = MappedFiles(files)  # transformers maps the files again, later.
        self.dtype_of = internals.planned_dtypes(model, model.config.dtype)
        tensors = map_tensors(files)
        entries = request.reader.entries(tensors)
        placement = Placement(model, request.key_mapping, request.reader, entries)
        self.sources, self.unplaced = placement.sources, [entry.name for entry in placement.unplaced]
        self.taken = {entry.prefix + part for entry in entries for part in entry.tensors}
        split = SplitExperts[Tensor](placement.names)
        floats = self._float_tensors(tensors, entries, placement.names, split)
        self.float_stacks = split.stacks()  # transformers would not join these.
        for name, stack in self.float_stacks.items():
            if name in self.sources or name in floats:
                raise CheckpointError(f"The checkpoint holds {name} twice, once as floats for each expert.")
            floats[name] = [part for expert in stack.experts for part in expert]
        if not self.sources:
            refuse_packed_tensors("The checkpoint", tensors.keys() - self.taken)
            raise CheckpointError(
                f"The checkpoint's config says that it is quantized with {request.reader.label}, but it holds no such "
                f"tensors for {type(model).__name__}. {ADVICE}"
            )
        self._untie(floats)

        check_patterns(model, request.options)
        self.packed: dict[str, _Packed] = {}
        everything = request.options.replace(low_bit=None, overrides={"*": "bf16"}, static_activations=())
        for target in select(model, everything, loading=True).targets:
            if key := next((key for key in _keys(target) if key in self.sources), None):
                self.packed[key] = self._plan(target, self.sources[key])
        self.format = self._main_format()
        self.float_load = self._float_load(floats)

    def _float_tensors(
        self,
        tensors: dict[str, Tensor],
        entries: list[Entry],
        names: internals.CheckpointNames,
        split: SplitExperts[Tensor],
    ) -> dict[str, list[Tensor]]:
        """Maps the model's keys to the tensors that transformers is to load, and takes those that it must not see."""
        floats, prefixes = dict[str, list[Tensor]](), {entry.prefix for entry in entries}
        for stored_key in sorted(tensors.keys() - self.taken, key=names.load_order):
            tensor, key = tensors[stored_key], names.find(stored_key)[0]
            if key in self.sources:
                raise CheckpointError(f"The checkpoint holds {key} both quantized and as the tensor {stored_key}.")
            if key in names.state:
                is_codes = not tensor.is_floating_point() or tensor.element_size() == 1
                if is_codes and tensor.ndim > 1 and names.state[key].is_floating_point():
                    raise CheckpointError(
                        f"The checkpoint's tensor {stored_key} is {dtype_name(tensor.dtype)}, and has no scales."
                    )
                floats.setdefault(key, []).append(tensor)
            elif split.claim(key, tensor):
                self.taken.add(stored_key)
            elif stored_key.removesuffix("bias") in prefixes and not tensor.any():
                self.taken.add(stored_key)  # AutoGPTQ gives every linear a bias.
            elif ACTIVATION_SCALES.search(stored_key):
                self.taken.add(stored_key)
        return floats

    def _untie(self, floats: dict[str, list[Tensor]]) -> None:
        """A tool that quantizes a tied head may store it apart from the embedding, and leave the tie in the config."""
        for pair in list(internals.declared_ties(self.model)):
            if any(key in self.sources for key in pair) and all(key in self.sources or key in floats for key in pair):
                internals.drop_tie(self.model, pair[0])

    def _plan(self, target: Target, sources: list[Source]) -> _Packed:
        options, slot = self.request.options, target.distinct[0]
        is_plain_linear = len(target.distinct) == 1 and not (slot.is_stack or isinstance(slot.module, nn.Embedding))
        named = forced.name if (forced := override(options, target.slots)) else None
        format = choose_format(sources, is_plain_linear, named or options.low_bit)
        if named not in (None, format.name):
            raise CheckpointError(
                f"overrides asks for {named} in {target.name}, which the checkpoint holds quantized, as "
                f"{format.name}. Rounding twice loses accuracy: name only weights that it holds as floats."
            )
        return _Packed(target.distinct, sources, format, shared_input_order(sources, is_plain_linear))

    def _main_format(self) -> Format:
        """Returns the format of most weights, once it is known to be what the caller has asked for."""
        counts = Counter[Format]()
        for each in self.packed.values():
            counts[each.format] += each.slots[0].weight.numel()
        if not counts:
            return FORMATS["bf16"]
        (format, _), request = counts.most_common(1)[0], self.request
        if format.code_bits != request.bits and (request.bits or request.options.low_bit not in (None, format.name)):
            asked = f"load_in_{request.bits}bit" if request.bits else f"the format {request.options.low_bit}"
            raise CheckpointError(
                f"The checkpoint is quantized with {request.reader.label} already, and its values are {format.name}'s. "
                f"Pass load_in_low_bit='auto' to keep them. For {asked}, start from the original float model."
            )
        return format

    def _float_load(self, floats: dict[str, list[Tensor]]) -> FloatLoad:
        """Packs the float matrices that the caller wants rounded, or that one of our formats holds as they are."""
        options = self.request.options.replace(low_bit="bf16")
        load = FloatLoad(self.model, options, self.transformers_files, self.model.config.dtype)
        targets = []
        for target in load.targets:
            tensors = [tensor for key in _keys(target) for tensor in floats.get(key, ())]
            format = target.format if override(options, target.slots) else _lossless_format(tensors, self.files)
            if format and not self.sources.keys() & _keys(target):
                target.format = format
                targets.append(target)
            else:
                for key in _keys(target):
                    del load.by_key[key]
        load.targets = targets
        return load

    def bytes_per_weight(self, key: str) -> float | None:
        planned = self.packed.get(key) or self.float_load.by_key.get(key)
        return planned.format.bits_per_weight / 8 if planned else None

    def loaded(self, missing: set[str], misshapen: list[Any], unexpected: set[str], device_map: Any) -> None:
        for key, stack in self.float_stacks.items():
            for tensor in self.float_load.convert({key: joined_floats(key, stack, self.files)}).values():
                self._set(key, tensor, internals.device_of(device_map, key))
        if isinstance(self.float_load.error, ValueError):
            raise CheckpointError(f"The checkpoint is damaged. {self.float_load.error}") from self.float_load.error
        self.float_load.loaded(set(), misshapen, unexpected)
        if really_missing := self._really_missing(missing):
            refuse_packed_tensors("The checkpoint", unexpected)
        stored.refuse_mismatches(really_missing, [] if self.request.ignore_mismatched_sizes else misshapen)
        unplaced = internals.worth_reporting(self.model, self.unplaced)
        stored.refuse_unexpected(self.model, self.request.saved_config, unexpected | unplaced)
        for key in internals.tqdm(list(self.sources), desc="Repacking weights", delay=2):
            self._install(key, internals.device_of(device_map, key))

    def _really_missing(self, missing: set[str]) -> set[str]:
        """Returns the missing keys, except those that a tie will fill and those of a head that was never saved."""
        model, ties = self.model, list(internals.declared_ties(self.model))
        lacking = internals.worth_reporting(model, missing, are_missing=True)
        for _, source in ties:
            group = {source, *(target for target, other in ties if other == source)}
            lacking -= group if group - missing else set()
        tensors = model.state_dict(keep_vars=True)  # A module that has two names is stored under one.
        lacking = {key for key in lacking if tensors[key].is_meta and not self._is_alias(key)}
        if type(model).__name__ in (model.config.architectures or [type(model).__name__]):
            return lacking
        base = "" if model.base_model is model else f"{model.base_model_prefix}."
        return {key for key in lacking if key.startswith(base) and "pooler" not in key.split(".")}

    def _is_alias(self, key: str) -> bool:
        slot = slot_of(self.model, key)
        return any(slot in each.slots for each in self.packed.values())

    def _install(self, key: str, device: Any) -> None:
        slot = slot_of(self.model, key)
        if planned := self.packed.get(key):
            layout = slot.layout
            matrix = repack(planned.format, planned.sources, layout.rows, planned.input_order, self.files)
            install(planned.slots, layout.weight(matrix.to(torch.device(device)), self.dtype_of(key)))
        else:
            values = slot.oriented(dequantize(self.sources[key], self.files)).reshape(slot.weight.shape)
            self._set(key, values, device)

    def _set(self, key: str, values: Tensor, device: Any) -> None:
        """Puts floats, or the bytes that `float_load` has packed, where transformers would."""
        slot, is_float = slot_of(self.model, key), values.is_floating_point()
        values = values.to(device, self.dtype_of(key) if is_float else None).contiguous()
        setattr(slot.module, slot.leaf, values if slot.leaf in slot.module._buffers else nn.Parameter(values, is_float))
        internals.mark_initialized(slot.weight)

    def final_config(self) -> LowBitConfig:
        """Returns options that select just what the model holds, which `explain` and a later conversion go by."""
        held = {
            name: slot.packed.matrix.format.name if slot.packed is not None else None
            for name, slot in named_slots(self.model, False)
        }
        config = self.request.options.replace(low_bit=self.format.name)
        selected = {name: target.format.name for target in select(self.model, config).targets for name in target.slots}
        changed = _patterns(held, (name for name in held if held[name] != selected.get(name)))
        return config.replace(
            overrides=config.overrides | {pattern: format for pattern, format in changed.items() if format},
            modules_to_not_convert=[*config.modules_to_not_convert, *(name for name in changed if not changed[name])],
        )


def _patterns(formats: dict[str, str | None], names: Iterable[str]) -> dict[str, str | None]:
    """Names the modules with a `*` for their layers' numbers, wherever all that such a pattern matches are alike."""
    found: dict[str, str | None] = {}
    is_uniform: dict[str, bool] = {}
    for name in names:
        if (pattern := re.sub(r"(?<=\.)\d+(?=\.)", "*", name)) not in is_uniform:
            is_uniform[pattern] = all(formats[each] == formats[name] for each in formats if matches(pattern, each))
        found[pattern if is_uniform[pattern] else name] = formats[name]
    return dict(sorted(found.items(), key=lambda pair: len(pair[0])))
