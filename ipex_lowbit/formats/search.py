"""Chooses each block's scale, in plain torch. csrc/kernels/quantize.h does the same natively."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_WEIGHTS_AT_ONCE = 1 << 15  # The limit is low because each weight is rounded with all candidate scales at once.


def inverse(x: Tensor) -> Tensor:
    """Returns 1 / x, or 0 where that would overflow."""
    return torch.where(x.abs() < 1e-36, 0, 1 / x)


@dataclass(frozen=True)
class Search:
    """Lists the candidate scales for a block.

    Each maps the block's largest weight to `peak` times one of `count` factors: `first`, `first + step`, and so on.
    """

    peak: float
    first: float
    step: float = 0.02
    count: int = 16

    def fit(
        self, blocks: Tensor, importance: Tensor, nearest: Callable[[Tensor], Tensor], with_minimum: bool
    ) -> tuple[Tensor, Tensor]:
        """Returns the scales and minimums with the least weighted error, refitting each candidate by least squares."""
        parts = blocks.split(max(1, _WEIGHTS_AT_ONCE // blocks[0].numel()))
        scales, minimums = zip(*(self._fit(part, importance, nearest, with_minimum) for part in parts), strict=True)
        return torch.cat(scales), torch.cat(minimums)

    def _fit(
        self, blocks: Tensor, importance: Tensor, nearest: Callable[[Tensor], Tensor], with_minimum: bool
    ) -> tuple[Tensor, Tensor]:
        low, high = blocks.aminmax(dim=-1, keepdim=True)
        origin = low if with_minimum else torch.zeros_like(low)
        peak = high - low if with_minimum else torch.where(high < low.abs(), low, high)
        x = (blocks - origin) * inverse(peak)
        squares = (blocks * inverse(torch.maximum(low.abs(), high.abs()))).square()
        cost = (squares + squares.mean(-1, keepdim=True)).sqrt() * importance

        def total(values: Tensor | float) -> Tensor:
            return (cost * values).sum(-1, keepdim=True)

        # Without a minimum the fit must pass through zero, so the means are set to zero.
        per_cost = inverse(total(1.0)) * with_minimum
        sum_x = total(x)
        # The gains are computed in float32, as in the native core: 16-bit weights often land exactly between two codes.
        factors = self.first + self.step * torch.arange(self.count, dtype=torch.float32, device="cpu")
        gains = (self.peak * factors).view(-1, 1, 1, 1).to(x.device)
        q = nearest(x * gains + with_minimum * (self.peak - gains) / 2)
        sum_q = total(q)
        mean_q = sum_q * per_cost
        covariance = total(q * x) - mean_q * sum_x
        slope = covariance * inverse(total(q * q) - mean_q * sum_q)
        explained, best = (slope * covariance).max(0, keepdim=True)
        fits = explained[0] > 0
        scale = torch.where(fits, slope.gather(0, best)[0], 1 / self.peak)
        minimum = torch.where(fits, (sum_x * per_cost - slope * mean_q).gather(0, best)[0], 0)
        return scale * peak, minimum * peak + origin
