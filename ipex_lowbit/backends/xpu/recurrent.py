"""All that lies between a recurrent op's projections: one launch for a short convolution, and three for a delta net."""

import torch
from torch import Tensor

from ...spec import GatedDeltaNet, Recurrent
from ..verification import verified
from .device import kernels
from .self_test.recurrent import compare_recurrent
from .self_test.samples import Samples, path_name
from .table import StepTable


def mix(op: Recurrent, projected: Tensor, table: StepTable, index: int) -> Tensor:
    """Returns the input of the op's last projection. `index` picks each sequence's state."""
    mixed = kernels().convolve(op, projected, table, index)
    return kernels().delta_rule(op, projected, mixed, table, index) if isinstance(op, GatedDeltaNet) else mixed


def kernels_work(op: Recurrent, dtype: torch.dtype, device: torch.device) -> bool:
    subject, traits = "The Triton short convolution", {"channels": op.channels, "taps": op.taps, "bias": op.conv.bias}
    if isinstance(op, GatedDeltaNet):
        heads = f"{op.value_heads} of {op.value_dim} on {op.key_heads} of {op.key_dim}"
        subject, traits = "The Triton delta net", traits | {"heads": heads, "grouped": op.grouped}
    path = path_name(subject, dtype, **traits)
    return verified(path, device, lambda: compare_recurrent(mix, op, Samples(device, dtype)))
