"""Decides which weights are packed, in what format, and why the others are not. It changes nothing."""

import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..errors import unknown
from ..formats import FORMATS, Format
from ..formats.matrix import PackedMatrix
from ..nn.convert import why_not_packable
from ..nn.slots import Slot, named_slots, slots_of
from ..nn.weight import PackedWeight
from ..transformers_internals import declared_ties
from .config import LowBitConfig
from .sensitive import sensitive_modules
from .weight_reads import weight_reads

EMBEDDING_GETTERS = ("get_input_embeddings", "get_per_layer_input_embeddings")  # Gemma 3n and 4 have the second.
_HEAD_NAMES = ("classifier", "score", "qa_outputs")
_VISION_NAMES = ("vision_model", "vision_tower", "visual", "multi_modal_projector", "mm_projector", "connector", "mlp1")


class Rotation(NamedTuple):
    """Holds what a rotated format needs besides the weights. Experts with inputs of their own have one of each."""

    input_scale: Tensor
    importance: Tensor  # This describes the scaled inputs, as formats/rotated.py says.

    def of_expert(self, number: int) -> "Rotation":
        return Rotation(self.input_scale[number], self.importance[number]) if self.input_scale.ndim == 2 else self


@dataclass
class Target:
    """Holds the slots that share one weight, under all their names, and the format to pack it in."""

    slots: dict[str, Slot]
    format: Format
    note: str | None = None  # This says why the format is not the one asked for.
    rotation: Rotation | None = None

    @property
    def name(self) -> str:
        return next(iter(self.slots))

    @property
    def distinct(self) -> list[Slot]:
        return list(dict.fromkeys(self.slots.values()))

    def matrix(self, cols: int, packed: Tensor) -> PackedMatrix:
        """Returns the matrix for the bytes that `pack` gave."""
        with torch.inference_mode(False):
            scales = self.rotation and {"input_scale": self.rotation.input_scale.to(packed.device, copy=True)}
        return PackedMatrix(self.format, cols, packed, scales or None)


@dataclass
class Selection:
    targets: list[Target] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)  # This gives the reason for each slot that stays float.


def matches(pattern: str, name: str) -> bool:
    """Returns whether a glob or a run of whole dotted components matches a module's name or a parent's."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def override(config: LowBitConfig, group: dict[str, Slot]) -> Format | None:
    """Returns the format that `overrides` gives the group, or None. The last pattern that matches wins."""
    found = [format for pattern, format in config.overrides.items() if any(matches(pattern, name) for name in group)]
    return FORMATS[found[-1]] if found else None


def check_patterns(model: nn.Module, config: LowBitConfig) -> None:
    matrices = [name for name, _ in named_slots(model, remove_duplicate=False)]
    names = [name for name, _ in model.named_modules(remove_duplicate=False)] + matrices
    for option, among in (("modules_to_not_convert", names), ("overrides", matrices)):
        for pattern in getattr(config, option):
            if not any(matches(pattern, name) for name in among):
                parts = (part for name in matrices for part in name.split(".") if part and not part.isdigit())
                raise unknown(f"name in {option}:", pattern, dict.fromkeys(parts))


def sharing_groups(model: nn.Module, loading: bool = False) -> list[dict[str, Slot]]:
    """Groups the slots by the weight that they share. While a model loads, its declared ties are used.

    A group also has any other parameter that is the same tensor.
    """
    groups: dict[Any, dict[str, Slot]] = {}
    source_of = dict(declared_ties(model)) if loading else {}
    for name, module in model.named_modules(remove_duplicate=False):
        own = slots_of(module)
        for slot in own or [Slot(module, leaf) for leaf in module._parameters if leaf != "bias"]:
            if (parameter := module._parameters.get(slot.leaf)) is not None:
                source = source_of.get(f"{name}.{slot.leaf}")
                shared = model.get_parameter(source) if source else parameter
                identity = id(shared.matrix.tie if type(shared) is PackedWeight else shared)
                groups.setdefault(identity, {})[slot.name(name)] = slot
            elif own and slot.leaf not in module._parameters:
                groups[slot] = {slot.name(name): slot}
    return [group for group in groups.values() if any(slot.is_packable for slot in group.values())]


def ask(model: nn.Module, getter: str) -> Any:
    """Returns the module that a getter such as `get_input_embeddings` finds, or None."""
    try:
        return getattr(model, getter)()
    except (AttributeError, NotImplementedError):
        return None


def _ask_each_model(model: nn.Module, getter: str) -> Iterable[Any]:
    return (ask(module, getter) for module in model.modules() if isinstance(module, PreTrainedModel))


def token_embeddings(model: nn.Module) -> set[nn.Module]:
    """Returns the input token embeddings of transformers models, and every embedding outside such a model."""
    inside = {part for module in model.modules() if isinstance(module, PreTrainedModel) for part in module.modules()}
    found = [
        *(each for getter in EMBEDDING_GETTERS for each in _ask_each_model(model, getter)),
        *set(model.modules()) - inside,
    ]
    return {module for module in found if isinstance(module, nn.Embedding)}


def _is_vision(name: str, module: nn.Module) -> bool:
    if name.rpartition(".")[2] in _VISION_NAMES:
        return True
    config = vars(module).get("config")
    is_vision_only = (
        hasattr(config, "patch_size") and not hasattr(config, "vocab_size") and not hasattr(config, "text_config")
    )
    return is_vision_only or str(getattr(config, "model_type", "")).startswith("siglip")


class _Rules:
    def __init__(self, model: nn.Module, config: LowBitConfig) -> None:
        self.config, self.reads, self.embeddings = config, weight_reads(model), token_embeddings(model)
        self.sensitive = sensitive_modules(model)
        self.heads = {*_ask_each_model(model, "get_output_embeddings")}
        if isinstance(model, PreTrainedModel):
            self.heads.update(module for name, module in model.named_children() if name in _HEAD_NAMES)
        self.vision = {
            part for name, module in model.named_modules() if _is_vision(name, module) for part in module.modules()
        }
        self.saved_as_floats = {
            part
            for module in model.modules()
            if type(module).__module__.startswith("sentence_transformers.")
            and not any(isinstance(each, PreTrainedModel) for each in module.modules())
            for part in module.modules()
        }
        self.adapters = {
            part
            for module in model.modules()
            for name in getattr(type(module), "adapter_layer_names", ())  # PEFT's tuner layers have this attribute.
            for part in getattr(module, name).modules()
        }

    def reason_to_keep(self, name: str, slot: Slot) -> str | None:
        module = slot.module
        if any(matches(pattern, name) for pattern in self.config.modules_to_not_convert):
            return "named in modules_to_not_convert"
        if module in self.adapters:
            return "it is an adapter"
        if not slot.is_packable:
            return f"{type(module).__name__} has no packed form"
        if module in self.saved_as_floats:
            return "sentence-transformers saves it as floats"
        return f"{self.reads[module]} reads its weight" if module in self.reads else why_not_packable(slot)

    def decide(self, group: dict[str, Slot]) -> Target | dict[str, str]:
        reasons = {name: reason for name, slot in group.items() if (reason := self.reason_to_keep(name, slot))}
        if reasons:
            return {name: reasons.get(name, f"tied to {next(iter(reasons))}, which stays float") for name in group}
        if len({slot.transposed for slot in group.values()}) > 1:
            return dict.fromkeys(group, "a Conv1D shares it with another kind of module")
        modules, forced = {slot.module for slot in group.values()}, override(self.config, group)
        embeds = [isinstance(module, nn.Embedding) for module in modules]
        if not forced and self.config.low_bit is None:
            return dict.fromkeys(group, "low_bit is None")
        if not forced and (reason := next(filter(None, map(self.sensitive.get, modules)), None)):
            return dict.fromkeys(group, reason)
        if all(embeds) and not modules & self.embeddings:
            return dict.fromkeys(group, "not a token embedding")
        target = Target(group, forced or FORMATS[str(self.config.low_bit)])
        small, per_row = target.format.code_bits < 8, target.format.name == "w8a8"
        if per_row and target.distinct[0].is_stack:
            target.note = "w8a8 has no experts"
        elif per_row and (any(embeds) or len(modules) > 1):
            target.note = "w8a8 has no embeddings and no shared weights"
        elif not forced and (small or per_row) and modules & self.heads:
            target.note = "an output head keeps 8 bits"
        elif not forced and small and modules & self.vision:
            target.note = "vision towers and projectors keep 8 bits"
        if target.note:
            target.format = FORMATS["sym_int8"]
        elif target.format.scales_inputs and any(embeds):
            target.format, target.note = FORMATS["iq4_nl"], "an embedding has no inputs to rotate"
        return target


def select(model: nn.Module, config: LowBitConfig, loading: bool = False) -> Selection:
    rules, selection = _Rules(model, config), Selection()
    for group in sharing_groups(model, loading):
        decision = rules.decide(group)
        if isinstance(decision, Target):
            selection.targets.append(decision)
        else:
            selection.kept.update(decision)
    return selection
