"""The steps of a conversion that `optimize_model` and the loaders share."""

import warnings

from torch import Tensor, nn

from . import backends
from .config import LowBitConfig
from .errors import FallbackWarning
from .formats.base import NotFinite, TooLarge
from .hf import methods
from .hf.saving import record_contents
from .kv.codecs import CODECS
from .nn.casts import protect_rope
from .nn.convert import has_matrix, match_class
from .nn.fused import fuse, has_fused_decoder, unfuse
from .nn.host import keep_on_host
from .nn.patches import set_patch_matmuls
from .rounding_twice import warn_of_lost_change
from .selection import Target, token_embeddings


def config_of(model: nn.Module) -> LowBitConfig | None:
    return vars(model).get("low_bit_config")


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
    """Stacks of matrices, as mixtures of experts hold them."""
    return {
        f"{name}.{attribute}": parameter
        for name, module in model.named_modules()
        for attribute, parameter in module.named_parameters(recurse=False)
        if parameter.ndim == 3 and min(parameter.shape) > 1 and not isinstance(module, nn.modules.conv._ConvNd)
    }


def finish(model: nn.Module, config: LowBitConfig) -> None:
    """Everything after the weights are packed. Running it again changes only what the config changed."""
    for module in filter(has_matrix, model.modules()):
        match_class(module)
    record_contents(model, config)
    for embedding in token_embeddings(model):
        keep_on_host(embedding, config.cpu_embedding)
    if config_of(model) is None:
        model.requires_grad_(False)
    vars(model)["low_bit_config"] = config
    protect_rope(model)
    set_patch_matmuls(model, config.optimize_llm)
    if config.optimize_llm:
        fuse(model, config.kv_cache, keep_float32=config.low_bit is None)
    else:
        unfuse(model)
    methods.attach(model, config)
    if config.low_bit is not None and (experts := expert_weights(model)):
        size = sum(parameter.nbytes for parameter in experts.values())
        share = size / sum(parameter.nbytes for parameter in model.parameters())
        message = f"{len(experts)} stacked expert tensors stay float: {size / 1e6:,.1f} MB, {share:.0%} of the model."
        warnings.warn(message, FallbackWarning, stacklevel=3)
