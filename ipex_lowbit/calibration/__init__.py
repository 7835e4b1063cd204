"""Turns calibration data into importances for the scale search, and into smoothing and static scales for w8a8."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..config import LowBitConfig
from ..errors import FallbackWarning, Unsupported
from ..models import Norm, describe
from ..nn.convert import as_matrix
from ..nn.fused import described_layers
from ..selection import Target
from .smoothing import choose_divisors, folded
from .statistics import Statistics, gather


@dataclass
class Calibration:
    """Changes that are worked out but not yet made."""

    importance: dict[nn.Module, Tensor] = field(default_factory=dict)
    column_factors: dict[nn.Module, Tensor] = field(default_factory=dict)
    norm_updates: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    buffers: list[tuple[nn.Module, str, Tensor]] = field(default_factory=list)

    def prepare(self, module: nn.Module, matrix: Tensor) -> tuple[Tensor, Tensor | None]:
        """The matrix to quantize for a module, and the importance of its columns."""
        factors = self.column_factors.get(module)
        return matrix if factors is None else matrix.float() * factors.to(matrix.device), self.importance.get(module)

    def apply(self) -> None:
        """Once the modules are packed."""
        for parameter, value in self.norm_updates:
            parameter.data = value.to(parameter)
        for module, name, value in self.buffers:
            module.get_buffer(name).copy_(value)


class _Readers(NamedTuple):
    """Linears with one input, their roles, and the norm that makes it."""

    roles: dict[Any, str | None]
    norm: Norm | None = None


def _groups(model: nn.Module, modules: list[nn.Module]) -> Iterator[_Readers]:
    alone = dict.fromkeys(modules)
    for _, layer in described_layers(model):
        with contextlib.suppress(Unsupported):
            block = describe(layer)
            qkv, out, up, down = (dict.fromkeys(linears, role) for role, linears in block.roles.items())
            groups = [_Readers({**out}), _Readers({**down})]
            if block.attention.op.source == "cross":
                groups.append(_Readers({linear: qkv.pop(linear) for linear in block.attention.op.qkv[1:]}))
            if block.parallel:
                groups.append(_Readers({**qkv, **up}, block.attention.pre_norm))
            else:
                groups += [_Readers({**qkv}, block.attention.pre_norm), _Readers({**up}, block.mlp.pre_norm)]
            for group in groups:
                roles = {linear: role for linear, role in group.roles.items() if alone.pop(linear, True) is None}
                # A fold changes what the norm gives to every reader, so each of them has to make up for it.
                foldable = len(roles) == len(group.roles) and group.norm is not None and group.norm.weight is not None
                if roles:
                    yield _Readers(roles, group.norm if foldable else None)
    yield from (_Readers({module: None}) for module in alone)


def plan_smoothing(model: nn.Module, statistics: dict[nn.Module, Statistics], config: LowBitConfig) -> Calibration:
    plan = Calibration()
    for roles, norm in _groups(model, list(statistics)):
        seen = statistics[next(iter(roles))]
        static = [linear for linear, role in roles.items() if role in config.static_activations]
        divisors = choose_divisors(
            seen, [as_matrix(each, each.weight) for each in roles], config.smooth_alpha, bool(static)
        )
        if norm is None:
            plan.buffers += [(linear, "input_scale", 1 / divisors) for linear in roles]
        else:
            divisors, updates = folded(norm, divisors)
            plan.norm_updates += updates
        plan.column_factors.update(dict.fromkeys(roles, divisors))
        plan.buffers += [(linear, "static_scale", (seen.largest / divisors).max() / 127) for linear in static]
    if config.static_activations and not any(name == "static_scale" for _, name, _ in plan.buffers):
        raise ValueError("static_activations names roles in fused blocks, and the calibration data reached none.")
    return plan


def calibrate(model: nn.Module, targets: list[Target], config: LowBitConfig, data: Any) -> Calibration:
    """Runs the data through the float model, and changes nothing."""
    linears = {
        each.distinct[0]: each.format for each in targets if not any(isinstance(m, nn.Embedding) for m in each.distinct)
    }
    wanted = {
        module: format.name == "w8a8"
        for module, format in linears.items()
        if format.name == "w8a8" or format.code_bits < 8
    }
    if not wanted:
        raise ValueError(
            "calibration applies to float weights on their way to w8a8 or to under 8 bits, and there are none."
        )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)  # The hooks send a fused layer down its stock forward.
        statistics = gather(model, wanted, data)
    plan = plan_smoothing(model, {module: each for module, each in statistics.items() if wanted[module]}, config)
    for module, each in statistics.items():
        if not wanted[module] and each.squares.any():
            relative = each.mean_square / each.mean_square.mean()
            plan.importance[module] = torch.clamp_min(relative, 1e-4)
    return plan
