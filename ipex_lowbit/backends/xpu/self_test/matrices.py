"""The matmuls and lookups of a layout, and those of a stack of experts.

The matrices have a width that needs padding, and scales of both signs, as the scale search produces them.
"""

from types import SimpleNamespace

import torch
from torch import Tensor

from ....formats import PANEL, Format, RotatedFormat
from ....formats.rotated import rotate
from ...verification import sample
from ..device import kernels
from ..layouts import Matrix
from .samples import Pairs

_COLS = 144


def _inputs(format: Format, tokens: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns inputs, and the same as a layout takes them."""
    x = (sample(tokens, _COLS) * 60).round().clamp(-127, 127) / 64
    x[:, 0] = 127 / 64  # With this peak, w8a8 rounds these inputs exactly.
    return x, (rotate(x) if isinstance(format, RotatedFormat) else x).to(dtype).to(device)


def compare_layout(layout: type[Matrix], format: Format, dtype: torch.dtype, device: torch.device) -> Pairs:
    rows = 2 * PANEL
    packed = format.quantize(sample(rows, _COLS))
    weights, matrix = format.dequantize(packed, _COLS), layout(format, format.panels(packed, _COLS).to(device), _COLS)
    unsmoothed = SimpleNamespace(
        input_scale=torch.ones(_COLS, device=device), static_scale=torch.zeros(1, device=device)
    )
    pairs = []
    for tokens in layout.token_counts:
        x, given = _inputs(format, tokens, dtype, device)
        pairs.append((matrix.multiply(given, slice(0, rows), unsmoothed), x @ weights.T))
    if not format.scales_inputs:
        ids = torch.tensor([5, 0], device="cpu")
        pairs.append((matrix.lookup(ids.to(device), PANEL, dtype), weights[ids + PANEL]))
    if not torch.equal(matrix.panels(slice(0, rows)).cpu(), format.panels(packed, _COLS)):
        raise ValueError("repacking changes the weights")
    return pairs


def compare_stack(format: Format, dtype: torch.dtype, device: torch.device) -> Pairs:
    """One expert gets more than a tile of tokens, and another gets none."""
    packed, chosen = format.quantize(sample(3 * PANEL, _COLS)), torch.tensor([2, 0, *[2] * 16], device="cpu")
    (x, given), panels = _inputs(format, 9, dtype, device), format.panels(packed, _COLS).to(device)
    weights = format.dequantize(packed, _COLS).view(3, PANEL, _COLS)[chosen]
    expected = (weights @ x.repeat_interleave(2, 0)[..., None])[..., 0]
    experts = chosen.int().to(device)
    return [
        (kernels().gemv(format, panels, given[:1], experts[:2], 3), expected[:2]),
        (kernels().gemm(format, panels, given, experts, 3), expected),
    ]
