"""Decides whether a subclass of Linear or Embedding can be packed, by running its forward on a packed weight."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ..formats import FORMATS
from ..formats.matrix import PackedMatrix
from ..transformers_internals import Conv1D
from .weight import PackedWeight

_EXEMPT_METHODS = ("__init__", "reset_parameters", "extra_repr", "forward")
_verdicts: dict[type, bool] = {}


class _NeverDecoded(PackedMatrix):
    def dequantized(self) -> Tensor:
        raise RuntimeError("The forward reads the weight's values.")


def _other_methods_use_weight(kind: type) -> bool:
    """Returns whether another method uses the weight, as when a LoRA layer merges into it on leaving training mode."""
    own = (base for base in kind.__mro__ if not base.__module__.startswith("torch.nn.modules."))
    methods = (each for base in own for name, each in vars(base).items() if name not in _EXEMPT_METHODS)
    return any("weight" in each.__code__.co_names for each in methods if inspect.isfunction(each))


def _runs_on_bytes(module: Any, kind: Any, rows: int, cols: int) -> bool:
    format, stand_in = FORMATS["sym_int4"], copy.copy(module)
    for table in ("_parameters", "_buffers"):
        vars(stand_in)[table] = {
            name: None if tensor is None or name == "weight" else torch.zeros(tensor.shape, dtype=tensor.dtype).float()
            for name, tensor in vars(module)[table].items()
        }
    matrix = _NeverDecoded(format, cols, torch.empty(format.shape(rows, cols), dtype=torch.uint8))
    stand_in._parameters["weight"] = PackedWeight.of(matrix, torch.float32, isinstance(module, Conv1D))
    looks_up = isinstance(module, nn.Embedding)
    x = torch.zeros(1, 2, dtype=torch.long) if looks_up else torch.zeros(1, 2, cols, dtype=torch.float32)
    return kind.forward(stand_in, x).shape == (1, 2, cols if looks_up else rows)


def only_multiplies(module: nn.Module, kind: type, shape: tuple[int, int]) -> bool:
    """Returns whether the class does one matmul or lookup, perhaps scaled or biased, and needs no float copy.

    The answer affects only speed: the class keeps its forward, and a packed weight reads as its values.
    """
    if type(module.weight) is not nn.Parameter or module._modules:
        return False
    if kind not in _verdicts:
        try:
            with torch.device("cpu"), torch.no_grad(), torch.random.fork_rng(devices=[]):
                _verdicts[kind] = not _other_methods_use_weight(kind) and _runs_on_bytes(module, kind, *shape)
        except Exception:  # A forward that fails on the probe is not a plain matmul or lookup.
            _verdicts[kind] = False
    return _verdicts[kind]
