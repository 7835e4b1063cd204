"""What passes between a matmul and the kernels on either side of it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ...spec import Norm


class Outputs(NamedTuple):
    """A linear's [tokens, outputs] results, which may be a view of a merged matmul's. Their reader adds the bias."""

    values: Tensor
    bias: Tensor | None = None

    def with_bias(self) -> Tensor:
        return self.values if self.bias is None else (self.values + self.bias).to(self.values.dtype)

    def columns(self, chosen: slice) -> "Outputs":
        return Outputs(self.values[:, chosen], None if self.bias is None else self.bias[..., chosen])

    def split(self, sizes: Sequence[int]) -> list["Outputs"]:
        return [self.columns(slice(sum(sizes[:n]), sum(sizes[: n + 1]))) for n in range(len(sizes))]


class Inputs(NamedTuple):
    """A linear's [tokens, inputs]. The kernel that wrote them may have scaled and rotated them for a rotated format."""

    values: Tensor
    is_rotated: bool = False


class Update(NamedTuple):
    """Makes sum_norm(x + norm(outputs) * row_scale * scale * multiplier) * sum_scale of the residual x."""

    outputs: Outputs
    norm: Norm | None = None
    row_scale: Tensor | None = None
    scale: Tensor | None = None
    gate: Tensor | None = None  # One number, whose tanh is the scale.
    multiplier: float = 1
    sum_norm: Norm | None = None
    sum_scale: Tensor | None = None
