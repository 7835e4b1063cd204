"""An Embedding with packed weights."""

from torch import Tensor, nn

from .. import backends
from .matrix import Operand
from .packed import PackedModule, plain_call


class LowBitEmbedding(PackedModule, nn.Embedding):
    stock_class = nn.Embedding

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        ordinary = plain_call(weight, input) and not (weight.transposed or weight.requires_grad or weight.matrix.scales)
        if ordinary and self.max_norm is None:
            return backends.embedding(Operand(weight.matrix, dtype=weight.dtype), input)
        return super().forward(input)
