"""Notices weights that were rounded before and then changed a little, as by merging an adapter into them."""

import functools
import warnings
import weakref

import torch
from torch import Tensor, nn

from .. import backends
from ..formats import BLOCK, PANEL, Format
from ..nn.slots import Slot

_COLUMNS = 8 * BLOCK
# Weights are near the grid if their rounding error is below this fraction of a jittered copy's. Trained weights give
# about 1.2.
_NEAR_GRID_RATIO = 0.8
_recorded_samples: weakref.WeakKeyDictionary[nn.Module, dict[str, Tensor]] = weakref.WeakKeyDictionary()


@functools.cache
def _jitter() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return 0.6 + 0.4 * torch.rand(PANEL, _COLUMNS, generator=generator, dtype=torch.float32, device="cpu")


def _storage_noise(sample: Tensor) -> float:
    """Returns the relative error of the narrowest float type that holds these values. Less is not a real change."""
    fitting = [each for each in (torch.bfloat16, torch.float16) if torch.equal(sample.to(each).float(), sample)]
    return torch.finfo(fitting[0]).eps / 2 if fitting else 1e-5


def _lies_near_the_grid(format: Format, matrix: Tensor) -> bool:
    """Returns whether the weights lie near the format's values but not on them, so rounding would move them back."""
    cols = min(_COLUMNS, matrix.shape[1] // BLOCK * BLOCK)
    if len(matrix) < PANEL or not cols or format.scales_inputs:  # The values of these depend on their scales.
        return False
    sample = matrix[:PANEL, :cols].float().cpu()
    # The jittered copy has the same kind of weights, with no relation to the format's values.
    both = torch.cat([sample, sample * _jitter()[:, :cols]])
    errors = (format.dequantize(backends.quantize(format, both), cols) - both) ** 2
    own, usual = errors.view(2, -1, BLOCK).mean(2).median(1).values.sqrt().tolist()
    return own < _NEAR_GRID_RATIO * usual and own > _storage_noise(sample) * float(sample.square().mean().sqrt())


def _first_matrix(weights: Tensor) -> Tensor:
    return weights[0] if weights.ndim == 3 else weights


def _corner_sample(matrix: Tensor) -> Tensor:
    return matrix[:PANEL, :_COLUMNS].detach().float().cpu().clone()


def remember_rounded(slot: Slot, format: Format, matrix: Tensor) -> None:
    """Records a sample of the weights of a module that `dequantize` has made, without changing the module."""
    if format.code_bits < 8 and not matrix.is_meta:
        _recorded_samples.setdefault(slot.module, {})[slot.leaf] = _corner_sample(_first_matrix(matrix))


def _has_changed(before: Tensor, now: Tensor) -> bool:
    return before.shape == now.shape and bool((now - before).norm() > _storage_noise(now) * before.norm())


def warn_of_lost_change(slot: Slot, format: Format, matrix: Tensor) -> None:
    """Warns if rounding would undo a small change to weights that were rounded before.

    A module from `dequantize` is compared with its recorded sample. One that was saved since is judged by its values.
    """
    if format.code_bits >= 8:
        return
    before, matrix = _recorded_samples.get(slot.module, {}).get(slot.leaf), _first_matrix(matrix)
    if _lies_near_the_grid(format, matrix) if before is None else _has_changed(before, _corner_sample(matrix)):
        warnings.warn(
            "Some weights were rounded before and then changed, as by merging an adapter into dequantize(model). "
            f"Rounding them again to {format} loses a small change. Merge the adapter into the original float model, "
            "keep it unmerged, or use sym_int8.",
            stacklevel=2,
        )
