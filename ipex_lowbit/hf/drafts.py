"""Plans a conversion to a rotated format on a draft: a quick 4-bit form of the model, which is then thrown away."""

import copy
import gc
import re
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..formats import FORMATS
from ..nn.bound import bound_function
from ..nn.convert import install
from ..nn.host import keep_on_host
from ..nn.slots import Slot
from ..quantize.calibration.own_text import require_own_text
from ..quantize.calibration.rotations import draft_config, draft_format, is_rotated, plan_rotations
from ..quantize.config import LowBitConfig, PlannedConfig
from ..quantize.packing import check_kv_cache, pack
from ..quantize.selection import Target, select, token_embeddings
from ..quantize.small_models import no_accuracy_warning
from ..transformers_internals import tqdm
from .conversion import finish

_PEFT_WRAPPING = re.compile(r"\.(base_layer|original_module)\b")


def plan_load(load: Callable[[LowBitConfig], nn.Module], config: LowBitConfig, data: Any) -> PlannedConfig:
    """Returns the config for a load in a rotated format. `load` reads the checkpoint under another config."""
    with warnings.catch_warnings(), no_accuracy_warning():
        warnings.simplefilter("ignore")  # The second load gives the warnings that apply.
        draft = load(draft_config(config))
    check_kv_cache(draft, config)
    rotations = plan_rotations(draft, select(draft, config).targets, data)
    del draft
    gc.collect()
    # An adapter's folder is loaded as its base, and PEFT then wraps some modules.
    return PlannedConfig(config, {_PEFT_WRAPPING.sub("", name): each for name, each in rotations.items()})


def _drop_wrappers(draft: nn.Module) -> None:
    """A function such as `torch.compile(model.forward)` is not copied, and would run the original's modules."""
    for module in draft.modules():
        if type(module).forward is not nn.Module.forward and not hasattr(module, "_hf_hook"):  # That is accelerate's.
            for name in ("forward", "generate"):
                if hasattr(type(module), name) and not bound_function(module, name):
                    vars(module).pop(name, None)


def _draft_of(model: nn.Module, targets: list[Target], config: LowBitConfig) -> nn.Module:
    """Copies the model without its weights' memory, and packs the copy."""
    copies: dict[int, Any] = {
        id(each): nn.Parameter(each.detach(), False) for each in model.parameters() if type(each) is nn.Parameter
    }
    try:
        draft = copy.deepcopy(model, copies)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"rot4 and rot3 calibrate on a copy of the model, and copy.deepcopy fails on it: {error}"
        ) from error
    _drop_wrappers(draft)
    for embedding in token_embeddings(draft):
        keep_on_host(embedding, False)
    for target in tqdm(targets, desc="Drafting", delay=2):
        slots = {name: Slot(copies[id(slot.module)], slot.leaf) for name, slot in target.slots.items()}
        own = Target(slots, FORMATS[draft_format(target.format.name)])
        weight, layout = (slot := own.distinct[0]).weight, slot.layout
        install(own.distinct, layout.weight(own.matrix(layout.cols, pack(own, slot.oriented(weight))), weight.dtype))
    finish(draft.eval(), draft_config(config))
    # Most CPUs are slow at torch's 16-bit operations.
    return nn.Module.to(draft, torch.float32) if all(each.is_cpu for each in draft.parameters()) else draft


def plan_in_place(model: nn.Module, targets: list[Target], config: LowBitConfig, data: Any) -> None:
    """Gives the rotated targets their rotations, and leaves the model as it is."""
    if data is None:
        require_own_text(model, next(each.format.name for each in targets if is_rotated(each.format)))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        draft = _draft_of(model, targets, config)
    rotations = plan_rotations(draft, targets, data)
    for target in targets:
        target.rotation = rotations.get(target.name)
