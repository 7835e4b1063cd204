"""Proves a description against the stock forward, on a stand-in for the layer and a few tokens.

The stand-in has the layer's classes and settings, and random float32 parameters. So no weight that happens to be zero
or small hides a mistake, and the proof costs the same for any size, format and device.
"""

import copy
import inspect
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import transformers_internals as internals
from ..backends.cpu.isolation import isolated
from ..backends.step import Segment, Step
from ..backends.torch import ops
from ..backends.torch.attention import mask_between
from ..backends.torch.runner import TorchRunner
from ..errors import Unsupported
from ..models.registry import describe, describer_of
from ..spec import Attention, Layer, Norm, Stack
from .guards import Guards, settings_of

_TOKENS, _SOURCE_TOKENS = 6, 5
_TOLERANCE = 1e-3  # Against the largest output. Float32's own error is a hundred times smaller.
_GAIN = 1.5  # Makes attention's scores large enough for a softcap to show.
_SCALARS = (bool, int, float, str, type(None))


class _Random:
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


class _ProofRunner(TorchRunner):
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


def _stand_in(module: Any, random: _Random) -> nn.Module:
    twin = bare_copy(module)
    for name, tensor in module._parameters.items():
        if tensor is not None and not (name == "weight" and isinstance(module, nn.Linear)):
            low, high = (-0.5, 0.5) if "bias" in name else (0.5, 1.5)
            twin._parameters[name] = nn.Parameter(random(low, high, *tensor.shape), False)
    for name, tensor in module._buffers.items():
        if tensor is not None:
            twin._buffers[name] = tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None)
    for name, part in module._modules.items():
        twin._modules[name] = None if part is None else _stand_in(part, random)
    if isinstance(module, nn.Linear):
        rows, cols = module.out_features, module.in_features
        bound = _GAIN * (3 / cols) ** 0.5
        twin.__class__, numbers = _HankelLinear, random(-bound, bound, rows + cols - 1)
        vars(twin).update(out_features=rows, in_features=cols, numbers=numbers)
        twin._parameters["weight"] = numbers.as_strided((rows, cols), (1, 1))
    return twin


def _use_eager_attention(layer: nn.Module) -> None:
    for part in layer.modules():
        if hasattr(config := vars(part).get("config"), "__dict__"):
            vars(part)["config"] = copy.copy(config)
            vars(part.config)[internals.ATTENTION_SETTING] = "eager"


def _uses_sdpa(layer: nn.Module) -> bool:
    configs = (vars(part).get("config") for part in layer.modules())
    return any(getattr(config, "__dict__", {}).get(internals.ATTENTION_SETTING) == "sdpa" for config in configs)


def _rotary_dims(layer: nn.Module, op: Attention) -> list[int]:
    """How many channels the layer's RoPE may turn, the likeliest first."""
    configs = (vars(part).get("config") for part in layer.modules())
    rope = (getattr(config, "rope_parameters", None) for config in configs)
    shares = [each.get("partial_rotary_factor", 1) for each in rope if isinstance(each, dict)]
    dims = (int(op.head_dim * share) // 2 * 2 for share in (*shares, 1, 0.5, 0.25))
    return [dim for dim in dict.fromkeys(dims) if dim]


def _stock_result(layer: nn.Module, description: Layer, random: _Random) -> tuple[Any, Step]:
    """The stock forward's output for a probe, and the same probe as a step."""
    x, segment, source = random(-1, 2, 1, _TOKENS, description.width), Segment(_TOKENS), None
    own, cross = ([each.op for each in description.attentions if each.op.is_cross == kind] for kind in (False, True))
    names = inspect.signature(type(layer).forward).parameters
    offered: dict[str, Any] = dict.fromkeys(("attention_mask", "cross_attention_mask", "full_text_row_masked_out_mask"))
    offered["position_ids"] = torch.arange(_TOKENS)[None]
    if any(op.softcap for op in own):  # Stock SDPA has no softcap.
        _use_eager_attention(layer)
    # With no mask, SDPA shows whether the layer itself is causal. Other code is causal only by its mask.
    if own and own[0].causal and (own[0].window or not _uses_sdpa(layer)):
        seen = mask_between(own[0], range(_TOKENS), range(_TOKENS), None, x.device)
        assert seen is not None
        offered["attention_mask"] = torch.zeros_like(seen, dtype=x.dtype).masked_fill(~seen, -torch.inf)[None, None]
    if cross:
        width: Any = cross[0].qkv[1].in_features
        source, segment.source_tokens = random(-1, 1, _SOURCE_TOKENS, width), _SOURCE_TOKENS
        offered["cross_attention_states"] = source[None]
    errors = []
    for dim in _rotary_dims(layer, own[0]) if own and "position_embeddings" in names else [0]:
        if dim:
            angles = random(-3, 3, _TOKENS, dim // 2).repeat(1, 2)
            segment.rotaries = ((angles.cos(), angles.sin()),)
            offered["position_embeddings"] = tuple(each[None] for each in segment.rotaries[0])
        try:
            output = type(layer).forward(layer, x.clone(), **{name: offered[name] for name in offered if name in names})
            return output, Step([segment], x[0], source=source)
        except Exception as error:  # The forward is foreign code, which may raise anything.
            errors.append(error)
    raise Unsupported(f"its stock forward fails on the probe of its description ({errors[0]!r:.200})")


def _prove(layer: nn.Module) -> str | None:
    """The reason why the description cannot be used, if there is one."""
    random = _Random()
    try:
        description = describe(stand_in := _stand_in(layer, random))
        expected, step = _stock_result(stand_in, description, random)
    except Unsupported as why:
        return str(why)
    got = _ProofRunner(Stack([description]))(step)[None]
    if not isinstance(expected, Tensor) or expected.shape != got.shape:
        return "its stock forward does not return a bare tensor of its input's shape"
    error = float((got - expected).abs().max() / expected.abs().max())
    return None if error <= _TOLERANCE else f"its description differs from its stock forward by {error:.1e} on a probe"


def _scalar_settings(module: nn.Module) -> tuple[Any, ...]:
    """What may tell a module's arithmetic from that of another of its class."""
    values = {name: vars(module)[name] for name in settings_of(module)}
    if isinstance(values.get("layer_idx"), int):
        values["layer_idx"] = min(values["layer_idx"], 1)  # A use of the index shows in the first or the second.
    shapes = [(name, tensor.shape) for name, tensor in module._parameters.items() if tensor is not None]
    return *((name, value) for name, value in values.items() if isinstance(value, _SCALARS)), *shapes


class Proofs:
    """One model's verdicts. Layers with the same classes, code and settings share one."""

    def __init__(self) -> None:
        self.verdicts: dict[Any, str | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Proofs, ()

    def require(self, layer: nn.Module, guards: Guards) -> None:
        config_values = [(name, value) for each in guards.configs for name, value in each.items()]
        key = (
            guards.code,
            describer_of(layer),
            *map(_scalar_settings, layer.modules()),
            *((name, value) for name, value in config_values if isinstance(value, _SCALARS)),
        )
        if key not in self.verdicts:
            self.verdicts[key] = isolated(lambda: _prove(layer))
        if reason := self.verdicts[key]:
            raise Unsupported(reason)
