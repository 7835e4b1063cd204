"""A cache under tensor parallelism. A fused layer keeps this rank's KV heads in it, and a stock forward all heads."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..state.outliers import outlier_channels
from .adopt import STOCK_LAYERS
from .layer import KVLayer


def held_heads(cache: Any, index: int) -> int:
    """Returns how many heads one of a dynamic cache's layers holds tokens of, or 0."""
    layers = getattr(cache, "layers", ())
    layer: Any = layers[index] if index < len(layers) else None
    if type(layer) not in (KVLayer, *STOCK_LAYERS) or not layer.get_seq_length():
        return 0
    return layer.states[0].heads if type(layer) is KVLayer else layer.keys.shape[1]


def gather_heads(layer: KVLayer, gather: Callable[[Tensor], Tensor]) -> None:
    """Gives a layer the heads of all ranks. `gather` does that for [batch, heads, tokens, head_dim]."""
    assert layer.codec is not None and layer.geometry is not None
    (key_rows, value_rows), codec, (batch, _, head_dim, device) = layer.encoded(), layer.codec, layer.geometry
    keys, values = (
        gather(codec.decode(*each)) for each in ((key_rows, head_dim, layer.outliers), (value_rows, head_dim))
    )
    first = layer.cumulative_length - keys.shape[2]
    layer.forget_tokens()
    layer.prepare(
        (batch, keys.shape[1], head_dim, device),
        layer.dtype,
        lambda: outlier_channels(keys.float().abs().sum((0, 2)), head_dim // 2 * 2),
    )
    layer.hold([codec.encode(keys, layer.outliers), codec.encode(values)], first)
