"""The last step of every conversion, whether the model was in memory or is being loaded."""

import warnings

import torch
from torch import nn

from ..errors import FallbackWarning
from ..fusion.install import fuse, unfuse
from ..nn.casts import protect_rope
from ..nn.convert import match_class, why_not_packable
from ..nn.host import keep_on_host
from ..nn.patches import set_patch_matmuls
from ..nn.pooling import set_pooling
from ..nn.slots import named_slots
from ..quantize.config import LowBitConfig, config_of
from ..quantize.packing import float_stacks
from ..quantize.selection import token_embeddings
from . import methods
from .saving import record_contents


def _align(model: nn.Module) -> None:
    """Older safetensors files put a tensor at any byte, and transformers maps it there. The core refuses that."""
    for tensor in (*model.parameters(), *model.buffers()):
        is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout is torch.strided
        if is_plain and tensor.data_ptr() % tensor.element_size():
            tensor.data = tensor.data.clone()


def finish(model: nn.Module, config: LowBitConfig) -> None:
    """Does all that follows the packing of the weights. Running it again changes only what the config changed."""
    for module in model.modules():
        match_class(module)
    record_contents(model, config)
    for embedding in token_embeddings(model):
        keep_on_host(embedding, config.cpu_embedding)
    if config_of(model) is None:
        model.requires_grad_(False)
    vars(model)["low_bit_config"] = config
    protect_rope(model)
    _align(model)
    set_patch_matmuls(model, config.optimize_llm)
    set_pooling(model, config.optimize_llm)
    if config.optimize_llm:
        fuse(model, config.kv_cache, keep_float32=config.low_bit is None)
    else:
        unfuse(model)
    methods.attach(model, config)
    if config.low_bit is not None:
        _warn_of_float_experts(model)


def _warn_of_float_experts(model: nn.Module) -> None:
    packable = {name for name, slot in named_slots(model) if slot.is_stack and not why_not_packable(slot)}
    if experts := {name: stack for name, stack in float_stacks(model).items() if name not in packable}:
        size = sum(parameter.nbytes for parameter in experts.values())
        share = size / sum(parameter.nbytes for parameter in model.parameters())
        message = f"{len(experts)} stacked expert tensors stay float: {size / 1e6:,.1f} MB, {share:.0%} of the model."
        warnings.warn(message, FallbackWarning, stacklevel=4)
