"""SmoothQuant (Xiao et al., 2023) moves an input channel's outliers into the weights, by scaling the two inversely."""

import torch
from torch import Tensor

from ...backends.torch.linear import round_tokens
from .statistics import Statistics

_ROWS_TRIED = 256


def _rounding_error(x: Tensor, weights: Tensor, divisors: Tensor, largest: Tensor | None) -> Tensor:
    dynamic = torch.zeros(())
    step = dynamic if largest is None else (largest / divisors).max() / 127
    rounded_x, rounded_weights = (
        torch.mul(*round_tokens(x, 1 / divisors, step)),
        torch.mul(*round_tokens(weights, divisors, dynamic)),
    )
    return (rounded_x @ rounded_weights.T - x @ weights.T).square().mean()


def choose_divisors(statistics: Statistics, matrices: list[Tensor], alpha: float, static: bool) -> Tensor:
    """Returns a divisor per input channel for matrices that share an input, or ones if smoothing would not help."""
    largest = statistics.largest
    columns = torch.stack([matrix.abs().amax(0).float().cpu() for matrix in matrices]).amax(0)
    # A channel that was quiet in the calibration data need not be quiet in use, so none counts as below the median.
    divisors = largest.clamp_min(largest.median()) ** alpha / columns.clamp_min(columns.median()) ** (1 - alpha)
    divisors, ones = divisors / divisors.median(), torch.ones_like(divisors)
    if not (divisors.isfinite() & (divisors > 0)).all():
        return ones
    weights = torch.cat([matrix[:: -(-len(matrix) // _ROWS_TRIED)].float().cpu() for matrix in matrices])
    smooth, plain = (
        _rounding_error(statistics.sample, weights, each, largest if static else None) for each in (divisors, ones)
    )
    return divisors if smooth < plain else ones
