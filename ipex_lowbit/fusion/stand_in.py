"""A stand-in for a layer, which has its classes and settings, and random float32 parameters.

So no weight that happens to be zero or small hides a mistake, and it costs the same for any size, format and device.
The stand-in for a sharded layer is whole.
"""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import transformers_internals as internals
from ..backends.torch import ops
from ..backends.torch.runner import TorchRunner
from ..introspection import stock_class
from ..nn.shards import shard_of
from ..spec import Norm
from ..transformers_internals import is_experts
from .guards import settings_of

_GAIN = 1.5  # Makes attention's scores large enough for a softcap to show.
_EXPERT_SIZE = 8


class Random:
    def __init__(self) -> None:
        self.generator = torch.Generator("cpu").manual_seed(0)

    def __call__(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32).uniform_(low, high, generator=self.generator)


class _HankelLinear(nn.Linear):
    """Its weight[i, j] is numbers[i + j], so that it takes no memory and multiplies by an FFT."""

    def forward(self, input: Tensor) -> Tensor:
        numbers: Any = self.numbers
        size = 1 << len(numbers).bit_length()
        spectrum = torch.fft.rfft(numbers, size) * torch.fft.rfft(input, size).conj()
        output = torch.fft.irfft(spectrum, size)[..., : self.out_features]
        return output.contiguous() if self.bias is None else output + self.bias


class ProofRunner(TorchRunner):
    """Runs nothing but plain torch."""

    def normalize(self, norm: Norm, x: Tensor) -> Tensor:
        return ops.normalize(norm, x)

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return ops.rotate(q, cos, sin), ops.rotate(k, cos, sin)

    def project(self, linears: Sequence[nn.Module], x: Tensor) -> Tensor:
        return torch.cat([each.forward(x) for each in linears], -1)


def bare_copy(module: nn.Module) -> Any:
    """A shallow copy in evaluation mode, with tables of its own, and no hooks or methods on the instance."""
    twin = object.__new__(type(module))
    vars(twin).update({name: vars(module)[name] for name in settings_of(module)} | vars(nn.Module()), training=False)
    for table in ("_parameters", "_buffers", "_modules"):
        vars(twin)[table] = OrderedDict(vars(module)[table])
    return twin


def _random_tensor(name: str, shape: Sequence[int], random: Random) -> Tensor:
    if "bias" in name or len(shape) < 2:
        return random(*((-0.5, 0.5) if "bias" in name else (0.5, 1.5)), *shape)
    bound = _GAIN * (3 / shape[-1]) ** 0.5
    return random(-bound, bound, *shape)


def _give_narrow_experts(twin: Any, random: Random) -> None:
    """Each matrix is a window on one row of numbers, so that a stack takes no memory."""
    count, width = len(twin.down_proj), twin.down_proj.shape[2 if twin.is_transposed else 1]
    up = ("gate_up_proj" if twin.has_gate else "up_proj", _EXPERT_SIZE * (1 + twin.has_gate), width)
    for name, rows, cols in (up, ("down_proj", width, _EXPERT_SIZE)):
        bound = 4 * _GAIN * (3 / cols) ** 0.5 if name != "down_proj" else 1 / cols  # The first reaches any usual clamp.
        stack = random(-bound, bound, count * rows + cols).as_strided((count, rows, cols), (rows, 1, 1))
        twin._parameters[name] = stack.mT if twin.is_transposed else stack
        if twin.has_bias:
            twin._parameters[f"{name}_bias"] = random(-0.5, 0.5, count, rows)


def stand_in_for(module: Any, random: Random) -> nn.Module:
    twin = bare_copy(module)
    if "chunk_size_feed_forward" in vars(twin):  # The chunks only save memory, and may not divide a probe's tokens.
        twin.chunk_size_feed_forward = 0
    for name, tensor in module._parameters.items():
        is_large = is_experts(module) and tensor is not None and tensor.ndim == 3
        if tensor is not None and not is_large and not (name == "weight" and isinstance(module, nn.Linear)):
            is_cut = name == "bias" and isinstance(module, nn.Linear) and shard_of(module)
            shape = (module.out_features,) if is_cut else tensor.shape
            twin._parameters[name] = nn.Parameter(_random_tensor(name, shape, random), False)
    for name, tensor in module._buffers.items():
        if tensor is not None and tensor.is_floating_point() and (tensor.ndim == 1 or tensor.is_meta):
            twin._buffers[name] = _random_tensor(name, tensor.shape, random)
        elif tensor is not None:
            values = torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor
            twin._buffers[name] = values.to("cpu", torch.float32 if tensor.is_floating_point() else None)
    for name, part in module._modules.items():
        twin._modules[name] = None if part is None else stand_in_for(part, random)
    if isinstance(module, nn.Linear):
        rows, cols = module.out_features, module.in_features
        bound = _GAIN * (3 / cols) ** 0.5
        twin.__class__, numbers = _HankelLinear, random(-bound, bound, rows + cols - 1)
        vars(twin).update(out_features=rows, in_features=cols, numbers=numbers)
        twin._parameters["weight"] = numbers.as_strided((rows, cols), (1, 1))
    elif is_experts(module):
        twin.__class__ = stock_class(module)
        _give_narrow_experts(twin, random)
        set_option(twin, internals.EXPERTS_SETTING, "eager")
    return twin


def set_option(stand_in: nn.Module, name: str, value: str) -> None:
    """Gives the modules of a stand-in copies of their configs, with one setting changed."""
    for part in stand_in.modules():
        if hasattr(config := vars(part).get("config"), "__dict__"):
            vars(part)["config"] = copy.copy(config)
            vars(part.config)[name] = value


def uses_sdpa(layer: nn.Module) -> bool:
    configs = (vars(part).get("config") for part in layer.modules())
    return any(getattr(config, "__dict__", {}).get(internals.ATTENTION_SETTING) == "sdpa" for config in configs)


def rotary_shares(layer: nn.Module) -> list[float]:
    """The shares of a head's channels that the layer's RoPE may turn, the likeliest first."""
    configs = (vars(part).get("config") for part in layer.modules())
    rope = (getattr(config, "rope_parameters", None) for config in configs)
    shares = [each.get("partial_rotary_factor", 1) for each in rope if isinstance(each, dict)]
    return list(dict.fromkeys((*shares, 1, 0.5, 0.25)))


def relative_error(got: Tensor, expected: Tensor) -> float:
    """The worst difference, against the largest expected value. A NaN counts as infinite."""
    return float(((got - expected).abs().max() / expected.abs().max()).nan_to_num(torch.inf, torch.inf))


def main_output(output: Any) -> tuple[Any, int]:
    """A layer's hidden states, and the length of the tuple that it returns them in, or 0. The rest must be None."""
    if type(output) is tuple and output and all(each is None for each in output[1:]):
        return output[0], len(output)
    return output, 0
