"""Runs attention pooling, where one query reads many tokens, without projecting every token."""

from typing import Any

import torch
from torch import Tensor, nn

from ..backends import cpu
from ..introspection import is_patched
from .bound import Bound, bound_function


def _may_pool(module: nn.Module) -> bool:
    return (
        type(module) is nn.MultiheadAttention
        and module.batch_first
        and module.in_proj_weight is not None
        and module.bias_k is None
        and not module.add_zero_attn
    )


def _is_pooling(attention: Any, inputs: tuple[Any, ...], padding: Any) -> bool:
    (query, key, value), tensors = inputs, [*inputs, *attention.parameters()]
    if not all(isinstance(each, Tensor) and not each.is_nested and cpu.serves(each) for each in tensors):
        return False
    if key.ndim != 3 or not key.numel() or any(each.dtype != query.dtype for each in tensors):
        return False
    batch, tokens, width = key.shape
    return (
        _may_pool(attention)
        and (query.shape, value.shape, width) == ((batch, 1, width), key.shape, attention.embed_dim)
        and (padding is None or (padding.shape, padding.dtype) == ((batch, tokens), torch.bool))
        and not (attention.training and attention.dropout)
        and not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
        and not torch.is_autocast_enabled("cpu")
        and not is_patched(nn.MultiheadAttention.forward, nn.MultiheadAttention.__module__)
    )


def _pool(attention: Any, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """The query goes back through the keys' projection, and the values' projection follows their weighted sum."""
    padding = kwargs.get("key_padding_mask")
    if len(args) != 3 or kwargs.keys() - {"key_padding_mask"} or not _is_pooling(attention, args, padding):
        return nn.MultiheadAttention.forward(attention, *args, **kwargs)
    query, keys, values = (each.float() for each in args)
    heads = attention.num_heads
    to_query, to_keys, to_values = attention.in_proj_weight.float().unflatten(0, (3, heads, -1))
    bias = attention.in_proj_bias
    # The keys' bias adds the same to every score, which the softmax ignores.
    query_bias, _, value_bias = (0, 0, 0) if bias is None else bias.float().view(3, heads, 1, -1)
    query = (query.transpose(0, 1) @ to_query.mT + query_bias) * attention.head_dim**-0.5  # [heads, batch, head_dim]
    scores = (query @ to_keys).transpose(0, 1) @ keys.mT
    weights = (scores if padding is None else scores.masked_fill(padding[:, None], -torch.inf)).softmax(-1)
    mixed = ((weights @ values).transpose(0, 1) @ to_values.mT + value_bias).transpose(0, 1).flatten(1)
    dtype, out = args[0].dtype, attention.out_proj
    return nn.functional.linear(mixed[:, None].to(dtype), out.weight, out.bias), weights.mean(1, keepdim=True).to(dtype)


def set_pooling(model: nn.Module, wanted: bool) -> None:
    for module in model.modules():
        if wanted and _may_pool(module) and "forward" not in vars(module):
            module.forward = Bound(_pool, module)
        elif not wanted and bound_function(module, "forward") is _pool:
            del module.forward
