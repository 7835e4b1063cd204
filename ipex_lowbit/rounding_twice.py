"""Notices weights that were rounded before and then changed a little, as by merging an adapter into them."""

import functools
import warnings

import torch
from torch import Tensor

from . import backends
from .formats import BLOCK, PANEL, Format

_COLUMNS = 8 * BLOCK
_NEAR = 0.8  # Of the jittered copy's rounding error. Trained weights give about 1.2.


@functools.cache
def _jitter() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return 0.6 + 0.4 * torch.rand(PANEL, _COLUMNS, generator=generator, dtype=torch.float32, device="cpu")


def _storage_noise(sample: Tensor) -> float:
    """The relative error of the narrowest float type that holds these values, which is no change of theirs."""
    fitting = [each for each in (torch.bfloat16, torch.float16) if torch.equal(sample.to(each).float(), sample)]
    return torch.finfo(fitting[0]).eps / 2 if fitting else 1e-5


def loses_a_change(format: Format, matrix: Tensor) -> bool:
    """Whether the weights lie near the format's values but not on them. Rounding would put them back."""
    cols = min(_COLUMNS, matrix.shape[1] // BLOCK * BLOCK)
    if format.code_bits >= 8 or len(matrix) < PANEL or not cols:
        return False
    sample = matrix[:PANEL, :cols].float().cpu()
    # The jittered copy has the same kind of weights, with no relation to the format's values.
    both = torch.cat([sample, sample * _jitter()[:, :cols]])
    errors = (format.dequantize(backends.quantize(format, both), cols) - both) ** 2
    own, usual = errors.view(2, -1, BLOCK).mean(2).median(1).values.sqrt().tolist()
    return own < _NEAR * usual and own > _storage_noise(sample) * float(sample.square().mean().sqrt())


def warn_of_lost_change(format: Format, matrix: Tensor) -> None:
    if loses_a_change(format, matrix):
        warnings.warn(
            f"Some weights are {format} values with a small change, as after merging an adapter into "
            f"dequantize(model). Rounding them to {format} again loses most of that change. Merge into the original "
            "float model, keep the adapter unmerged, or use sym_int8.",
            stacklevel=2,
        )
