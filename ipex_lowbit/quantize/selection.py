"""Decides which weights are packed, in what format, and why the others are not. It changes nothing."""

import fnmatch
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from ..errors import unknown
from ..formats import FORMATS, Format
from ..nn.convert import has_matrix, why_not_packable
from ..nn.weight import PackedWeight
from ..transformers_internals import Conv1D, declared_ties
from .config import LowBitConfig
from .weight_reads import weight_reads

_HEAD_NAMES = ("classifier", "score", "qa_outputs")
_VISION_NAMES = ("vision_model", "vision_tower", "visual", "multi_modal_projector", "mm_projector", "connector", "mlp1")


@dataclass
class Target:
    """Holds the modules that share one weight, under all their names, and the format to pack it in."""

    modules: dict[str, Any]
    format: Format
    note: str | None = None  # This says why the format is not the one asked for.

    @property
    def name(self) -> str:
        return next(iter(self.modules))

    @property
    def distinct(self) -> list[Any]:
        return list(dict.fromkeys(self.modules.values()))


@dataclass
class Selection:
    targets: list[Target] = field(default_factory=list)
    kept: dict[str, str] = field(default_factory=dict)  # This gives the reason for each module that stays float.


def matches(pattern: str, name: str) -> bool:
    """Returns whether a glob or a run of whole dotted components matches a module's name or a parent's."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def check_patterns(model: nn.Module, config: LowBitConfig) -> None:
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    matrices = [name for name in names if has_matrix(model.get_submodule(name))]
    for option, among in (("modules_to_not_convert", names), ("overrides", matrices)):
        for pattern in getattr(config, option):
            if not any(matches(pattern, name) for name in among):
                parts = (part for name in matrices for part in name.split(".") if part and not part.isdigit())
                raise unknown(f"name in {option}:", pattern, dict.fromkeys(parts))


def sharing_groups(model: nn.Module, loading: bool = False) -> list[dict[str, nn.Module]]:
    """Groups the modules by the weight matrix that they share. While a model loads, its declared ties are used."""
    groups: dict[int, dict[str, nn.Module]] = {}
    source_of = dict(declared_ties(model)) if loading else {}
    for name, module in model.named_modules(remove_duplicate=False):
        for attribute, parameter in module._parameters.items():
            if parameter is not None and (attribute == "weight" if has_matrix(module) else attribute != "bias"):
                source = source_of.get(f"{name}.{attribute}")
                shared = model.get_parameter(source) if source else parameter
                groups.setdefault(id(shared.matrix.tie if type(shared) is PackedWeight else shared), {})[name] = module
        if has_matrix(module) and "weight" not in module._parameters:
            groups[id(module)] = {name: module}
    return [group for group in groups.values() if any(map(has_matrix, group.values()))]


def _ask_each_model(model: nn.Module, getter: str) -> Iterable[Any]:
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            try:
                yield getattr(module, getter)()
            except (AttributeError, NotImplementedError):
                continue


def token_embeddings(model: nn.Module) -> set[nn.Module]:
    """Returns the input token embeddings of transformers models, and every embedding outside such a model."""
    inside = {part for module in model.modules() if isinstance(module, PreTrainedModel) for part in module.modules()}
    found = [*_ask_each_model(model, "get_input_embeddings"), *set(model.modules()) - inside]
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

    def reason_to_keep(self, name: str, module: nn.Module) -> str | None:
        if any(matches(pattern, name) for pattern in self.config.modules_to_not_convert):
            return "named in modules_to_not_convert"
        if module in self.adapters:
            return "it is an adapter"
        if not has_matrix(module):
            return f"{type(module).__name__} has no packed form"
        if module in self.saved_as_floats:
            return "sentence-transformers saves it as floats"
        return f"{self.reads[module]} reads its weight" if module in self.reads else why_not_packable(module)

    def override(self, group: dict[str, nn.Module]) -> Format | None:
        """Returns the format that `overrides` gives the group, or None. The last pattern that matches wins."""
        found = [
            format for pattern, format in self.config.overrides.items() if any(matches(pattern, name) for name in group)
        ]
        return FORMATS[found[-1]] if found else None

    def decide(self, group: dict[str, nn.Module]) -> Target | dict[str, str]:
        reasons = {name: reason for name, module in group.items() if (reason := self.reason_to_keep(name, module))}
        if reasons:
            return {name: reasons.get(name, f"tied to {next(iter(reasons))}, which stays float") for name in group}
        if len({isinstance(module, Conv1D) for module in group.values()}) > 1:
            return dict.fromkeys(group, "a Conv1D shares it with another kind of module")
        modules, forced = set(group.values()), self.override(group)
        embeds = [isinstance(module, nn.Embedding) for module in modules]
        if not forced and self.config.low_bit is None:
            return dict.fromkeys(group, "low_bit is None")
        if all(embeds) and not modules & self.embeddings:
            return dict.fromkeys(group, "not a token embedding")
        target = Target(group, forced or FORMATS[str(self.config.low_bit)])
        small, per_row = target.format.code_bits < 8, target.format.name == "w8a8"
        if per_row and (any(embeds) or len(modules) > 1):
            target.note = "w8a8 has no embeddings and no shared weights"
        elif not forced and (small or per_row) and modules & self.heads:
            target.note = "an output head keeps 8 bits"
        elif not forced and small and modules & self.vision:
            target.note = "vision towers and projectors keep 8 bits"
        if target.note:
            target.format = FORMATS["sym_int8"]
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
