"""Turns one stored tensor into floats."""

import gguf
import numpy as np
import torch
from torch import Tensor

from ...errors import CheckpointError
from .header import StoredTensor


def decode(tensor: StoredTensor) -> Tensor:
    try:
        with np.errstate(all="ignore"):
            values = gguf.dequantize(tensor.read(), tensor.type)
    except NotImplementedError as error:
        raise CheckpointError(f"The gguf package cannot decode {tensor.name}, of type {tensor.type.name}.") from error
    if not np.isfinite(values).all():
        raise CheckpointError(f"{tensor.path} is damaged: {tensor.name} holds NaN or infinite values.")
    return torch.from_numpy(values).view(tensor.shape)
