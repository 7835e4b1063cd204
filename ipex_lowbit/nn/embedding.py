"""An Embedding with packed weights."""

from torch import Tensor, nn

from .. import backends
from ..formats.matrix import Operand
from .packed import PackedModule
from .weight import PackedWeight


def _is_frozen_table(weight: PackedWeight) -> bool:
    return not (weight.transposed or weight.matrix.scales or weight.requires_grad)


class LowBitEmbedding(PackedModule, nn.Embedding):
    stock_class = nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if self._may_skip_stock_forward(weight, input) and self.max_norm is None and _is_frozen_table(weight):
            return backends.embedding(Operand(weight.matrix, dtype=weight.dtype), input)
        return super().forward(input)
