"""What a back end is handed for one pass through a block."""

from typing import NamedTuple

from torch import Tensor

from ..kv.layer import KVLayer


class LayerCall(NamedTuple):
    """Shapes are checked already. Dtypes, devices and strides are as the caller had them."""

    x: Tensor  # [batch, tokens, width]
    rotary: tuple[Tensor, Tensor] | None  # cos and sin, [batch or 1, tokens, rotary_dim]
    mask: Tensor | None  # Bool or additive, broadcast to [batch, heads, tokens, keys]. It overrides `causal`.
    causal: bool
    cache: KVLayer | None
    new_keys: int
    source: Tensor | None  # Cross attention: [batch, new_keys, its width]
    mlp_row_scale: Tensor | None  # [batch, 1, tokens, 1]
