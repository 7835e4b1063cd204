"""Packs one weight, and checks what a conversion asks for against what the model has."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import backends
from ..backends.cpu.memory import empty_weight
from ..formats import PANEL, Format, RotatedFormat
from ..formats.base import NotFinite, TooLarge
from ..fusion.install import has_fused_decoder
from ..nn.slots import dotted
from ..nn.weight import PackedWeight
from ..state.codecs import CODECS
from ..torch_internals import ConvBase
from .config import LowBitConfig
from .rounding_twice import warn_of_lost_change
from .selection import Rotation, Target


def _quantize(format: Format, matrix: Tensor, rotation: Rotation | None, importance: Tensor | None = None) -> Tensor:
    if rotation is None:
        return backends.quantize(format, matrix, importance)
    scaled = matrix.to("cpu", torch.float32, copy=True).div_(rotation.input_scale)
    return backends.quantize(format, scaled, rotation.importance).to(matrix.device)


def _pack_stack(target: Target, stack: Tensor, on_packed: Callable[[int], None] | None) -> Tensor:
    """Packs one expert at a time, so that padding and transposing never copy the whole stack."""
    experts, outputs, inputs = stack.shape
    format, rotation, padding = target.format, target.rotation, -outputs % PANEL
    packed = empty_weight(format.shape(experts * (outputs + padding), inputs))
    for number, part in enumerate(packed.split(outputs + padding)):
        matrix = stack[number].cpu()
        own = rotation.of_expert(number) if rotation else None
        part.copy_(_quantize(format, F.pad(matrix, (0, 0, 0, padding)) if padding else matrix, own))
        if on_packed:
            on_packed(number)
    return packed.to(stack.device)


def pack(
    target: Target, matrix: Tensor, importance: Tensor | None = None, on_packed: Callable[[int], None] | None = None
) -> Tensor:
    """Packs [outputs, inputs], or a stack of such matrices. `on_packed` gets the number of each finished expert."""
    slot, format = target.distinct[0], target.format
    refusal = f"Cannot quantize {slot.key(target.name)}"
    if matrix.is_meta:
        raise ValueError(f"{refusal}: it is on the meta device, so it is offloaded or was never loaded.")
    if not matrix.is_floating_point() or matrix.element_size() == 1:
        raise ValueError(f"{refusal}: it is {matrix.dtype}, so something has quantized it already.")
    if isinstance(format, RotatedFormat) and target.rotation is None:
        raise ValueError(
            f"{refusal}: {format} runs the model before it packs it. Use optimize_model, or from_pretrained of one "
            "of ipex_lowbit's Auto classes."
        )
    try:
        if slot.is_stack:
            packed = _pack_stack(target, matrix, on_packed)
        else:
            packed = _quantize(format, matrix, target.rotation, importance)
    except (NotFinite, TooLarge) as error:
        raise ValueError(f"{refusal}: {error}.") from None
    warn_of_lost_change(slot, format, matrix)
    return packed


def check_kv_cache(model: nn.Module, config: LowBitConfig) -> None:
    if config.kv_cache is None or not CODECS[config.kv_cache].quantized:
        return
    if config.optimize_llm and has_fused_decoder(model):
        return
    cause = f"{type(model).__name__} has none" if config.optimize_llm else "optimize_llm is off"
    raise ValueError(f"kv_cache={config.kv_cache!r} needs a fused decoder layer, and {cause}.")


def float_stacks(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the float parameters that are stacks of matrices, as mixtures of experts hold them."""
    return {
        dotted(name, attribute): parameter
        for name, module in model.named_modules()
        for attribute, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3 and min(parameter.shape) > 1 and not isinstance(module, ConvBase)
        if type(parameter) is not PackedWeight
    }
