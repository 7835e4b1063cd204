"""What a back end is handed for one pass through a block."""

from typing import Any, NamedTuple

from torch import Tensor

from ..kv.layer import KVLayer


class FloatTensor(NamedTuple):
    """A layer's float tensor, where its module keeps it, and its address in host memory or 0.

    `share_memory_` frees a tensor's memory under any alias, and another thread may call it at any time.
    """

    table: dict[str, Any]
    name: str
    tensor: Tensor
    address: int

    def is_in_place(self) -> bool:
        return self.table.get(self.name) is self.tensor and (not self.address or self.tensor.data_ptr() == self.address)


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
