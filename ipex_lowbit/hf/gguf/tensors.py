"""Turns one stored tensor into floats, or into a packed matrix."""

import math

import gguf
import numpy as np
import torch
from torch import Tensor

from ...backends.cpu.memory import empty_weight
from ...errors import CheckpointError
from ...formats import FORMATS, Format
from ...formats.gguf import SAME_VALUES, from_gguf_rows
from ...quantize.packing import pack
from ...quantize.selection import Target
from .header import StoredTensor

_HALVES = {"F16": "fp16", "BF16": "bf16"}


def read_rows(tensor: StoredTensor, interleaved_heads: int | None) -> np.ndarray:
    """Returns the tensor's bytes, with the rows of each head in transformers' order."""
    rows = tensor.read()
    if interleaved_heads is None:
        return rows
    return rows.reshape(interleaved_heads, -1, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def decode(tensor: StoredTensor, rows: np.ndarray) -> Tensor:
    try:
        with np.errstate(all="ignore"):
            values = gguf.dequantize(rows.reshape(*tensor.shape[:-1], -1), tensor.type)
    except NotImplementedError as error:
        raise CheckpointError(f"The gguf package cannot decode {tensor.name}, of type {tensor.type.name}.") from error
    if not np.isfinite(values).all():
        raise CheckpointError(f"{tensor.path} is damaged: {tensor.name} holds NaN or infinite values.")
    return torch.from_numpy(values)


def lossless_format(tensor: StoredTensor) -> Format | None:
    kind = tensor.type.name
    return FORMATS[_HALVES[kind]] if kind in _HALVES else SAME_VALUES.get(kind)


def nearest_format(tensor: StoredTensor) -> Format:
    """Returns a format that holds the same values, or else one with more bits, so that rounding again adds little."""
    bits = 8 * tensor.size / math.prod(tensor.shape)
    return lossless_format(tensor) or FORMATS["asym_int5" if bits < 5 else "sym_int8" if bits < 16 else "fp16"]


def packed(target: Target, tensor: StoredTensor, rows: np.ndarray) -> Tensor:
    same = SAME_VALUES.get(tensor.type.name)
    try:
        if same is None or target.format is not same:
            return pack(target, decode(tensor, rows))
        blocks = from_gguf_rows(tensor.type.name, torch.from_numpy(rows), tensor.shape[1])
    except CheckpointError:
        raise
    except ValueError as error:
        raise CheckpointError(f"{tensor.path}: {tensor.name} cannot be {target.format.name}: {error}") from error
    return empty_weight(tuple(blocks.shape)).copy_(blocks)
