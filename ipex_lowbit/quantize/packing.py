"""Packs one weight, and checks what a conversion asks for against what the model has."""

from torch import Tensor, nn

from .. import backends
from ..formats.base import NotFinite, TooLarge
from ..fusion.install import has_fused_decoder
from ..state.codecs import CODECS
from ..torch_internals import ConvBase
from .config import LowBitConfig
from .rounding_twice import warn_of_lost_change
from .selection import Target


def pack(target: Target, matrix: Tensor, importance: Tensor | None = None) -> Tensor:
    refusal = f"Cannot quantize {target.name + '.' if target.name else ''}weight"
    if matrix.is_meta:
        raise ValueError(f"{refusal}: it is on the meta device, so it is offloaded or was never loaded.")
    if not matrix.is_floating_point() or matrix.element_size() == 1:
        raise ValueError(f"{refusal}: it is {matrix.dtype}, so something has quantized it already.")
    try:
        packed = backends.quantize(target.format, matrix, importance)
    except (NotFinite, TooLarge) as error:
        raise ValueError(f"{refusal}: {error}.") from None
    warn_of_lost_change(target.distinct[0], target.format, matrix)
    return packed


def check_kv_cache(model: nn.Module, config: LowBitConfig) -> None:
    if config.kv_cache is None or not CODECS[config.kv_cache].quantized:
        return
    if config.optimize_llm and has_fused_decoder(model):
        return
    cause = f"{type(model).__name__} has none" if config.optimize_llm else "optimize_llm is off"
    raise ValueError(f"kv_cache={config.kv_cache!r} needs a fused decoder layer, and {cause}.")


def expert_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the parameters that are stacks of matrices, as mixtures of experts hold them."""
    return {
        f"{name}.{attribute}": parameter
        for name, module in model.named_modules()
        for attribute, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3 and min(parameter.shape) > 1 and not isinstance(module, ConvBase)
    }
