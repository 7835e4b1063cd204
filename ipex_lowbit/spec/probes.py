"""Recognises norms and activation functions by their results, since every architecture has classes of its own."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import Unsupported

# An activation's position is its number in csrc/api.h.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "relu_squared": lambda x: F.relu(x).square(),
}
_LARGE = 6e4  # It passes any clamp but one at the limit of float16.


def _ramp(low: float, high: float, count: int) -> Tensor:
    return torch.linspace(low, high, count, dtype=torch.float32, device="cpu")


def _agrees(run: Callable[[Tensor], Tensor], x: Tensor, expected: Tensor) -> bool:
    try:
        with torch.no_grad():
            return torch.allclose(run(x.clone()), expected, rtol=1e-5, atol=1e-5)
    except Exception:  # Code that fails on the probe does not compute the expected function.
        return False


def identify_activation(function: Any) -> str:
    for name, known in ACTIVATIONS.items():
        if function is known:
            return name
    module = isinstance(function, nn.Module)
    run = partial(type(function).forward, function) if module else function
    x = torch.cat([_ramp(-8, 8, 65), _ramp(-1000, 1000, 41), _ramp(-_LARGE, _LARGE, 2)])
    for name, known in ACTIVATIONS.items():
        if not (module and list(function.parameters())) and _agrees(run, x, known(x)):
            return name
    raise Unsupported(f"the activation {getattr(function, '__name__', type(function).__name__)} has no fused kernel")


def identify_norm(module: Any) -> tuple[Literal["rms", "layer"], float, float]:
    """Returns the kind, epsilon and weight offset of a norm over the last dimension."""
    own = {name: value for name, value in module._parameters.items() if value is not None}
    shape: Any = own["weight"].shape if "weight" in own else getattr(module, "normalized_shape", (24,))
    is_plain = len(shape) == 1 and set(own) <= {"weight", "bias"} and not module._modules
    # A class that names no epsilon has one of the usual ones in its code.
    named = [value for name, value in vars(module).items() if "eps" in name and isinstance(value, int | float)]
    for eps in (named or (1e-5, 1e-6)) if is_plain else ():
        values = {"weight": _ramp(0.5, 1.5, shape[0]), "bias": _ramp(0.3, -0.2, shape[0])}
        values["weight"][-1:] = _LARGE / 2 / (shape[0] + 1) ** 0.5
        stand_in = copy.copy(module)
        stand_in._parameters = OrderedDict({**module._parameters, **{name: values[name] for name in own}})
        weight, bias = values["weight"] if "weight" in own else 1, values["bias"] if "bias" in own else 0
        # The second row is small enough for epsilon to matter. The third is large, and the fourth has one outlier.
        sizes = torch.tensor([[[1.0], [eps**0.5], [_LARGE / 3], [0]]], dtype=torch.float32, device="cpu")
        x = _ramp(-1, 3, shape[0]) * sizes
        x[0, 3, -1:] = 1
        kinds: tuple[tuple[Literal["rms", "layer"], Tensor], ...] = (
            ("rms", x),
            ("layer", x - x.mean(-1, keepdim=True)),
        )
        for kind, centred in kinds:
            normalized = centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
            for offset in (0, 1) if "weight" in own else (0,):
                if _agrees(partial(type(module).forward, stand_in), x, normalized * (weight + offset) + bias):
                    return kind, eps, offset
    raise Unsupported(f"{type(module).__name__} is not a plain RMS or layer norm")
