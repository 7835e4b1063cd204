"""Turns calibration data into importances for the scale search, and into smoothing and static scales for w8a8."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import Unsupported
from ...formats import Format, RotatedFormat
from ...fusion.install import described_layers
from ...models import describe
from ...nn.slots import Slot
from ...spec import Layer
from ..config import LowBitConfig
from ..selection import Target
from .smoothing import choose_divisors
from .statistics import Statistics, gather


@dataclass
class Calibration:
    """Changes that are worked out but not yet made."""

    importance: dict[nn.Module, Tensor] = field(default_factory=dict)
    column_factors: dict[nn.Module, Tensor] = field(default_factory=dict)
    buffers: list[tuple[nn.Module, str, Tensor]] = field(default_factory=list)

    def prepare(self, module: nn.Module, matrix: Tensor) -> tuple[Tensor, Tensor | None]:
        """The matrix to quantize for a module, and the importance of its columns."""
        factors = self.column_factors.get(module)
        return matrix if factors is None else matrix.float() * factors.to(matrix.device), self.importance.get(module)

    def apply(self) -> None:
        """Writes the w8a8 scales into the modules, which must be packed by now."""
        for module, name, value in self.buffers:
            getattr(module, name).copy_(value)


def _shared_inputs(layer: Layer) -> list[dict[Any, str | None]]:
    """The groups of a layer's linears that read one input, with each linear's role."""
    roles = {linear: role for role, linears in layer.roles.items() for linear in linears}
    entries: list[list[nn.Module]] = []
    inner: list[tuple[nn.Module, ...]] = []
    for before, sublayer in zip((None, *layer.sublayers), layer.sublayers, strict=False):
        first, *others = sublayer.op.linear_groups
        if not (before and sublayer.shares_input and sublayer.pre_norm is before.pre_norm):
            entries.append([])
        entries[-1] += first
        inner += others
    return [{linear: roles[linear] for linear in group} for group in (*inner, *entries)]


def _groups(model: nn.Module, modules: list[nn.Module]) -> Iterator[dict[Any, str | None]]:
    """Splits `modules` into groups that read one input. Those in a described layer come with their roles."""
    alone = dict.fromkeys(modules)
    for _, layer in described_layers(model):
        with contextlib.suppress(Unsupported):
            for group in _shared_inputs(describe(layer)):
                if members := [linear for linear in group if alone.pop(linear, True) is None]:
                    yield {linear: group[linear] for linear in members}
    for module in alone:
        yield {module: None}


def plan_smoothing(model: nn.Module, statistics: dict[nn.Module, Statistics], config: LowBitConfig) -> Calibration:
    """The divisors go to the linears, and never into a norm's weights: an adapter added later reads that norm too."""
    plan = Calibration()
    for roles in _groups(model, list(statistics)):
        seen = statistics[next(iter(roles))]
        static = [linear for linear, role in roles.items() if role in config.static_activations]
        matrices = [Slot(linear).oriented(linear.weight) for linear in roles]
        divisors = choose_divisors(seen, matrices, config.smooth_alpha, bool(static))
        plan.column_factors.update(dict.fromkeys(roles, divisors))
        plan.buffers += [(linear, "input_scale", 1 / divisors) for linear in roles]
        plan.buffers += [(linear, "static_scale", (seen.largest / divisors).max() / 127) for linear in static]
    if config.static_activations and not any(name == "static_scale" for _, name, _ in plan.buffers):
        raise ValueError("static_activations names roles in fused blocks, and the calibration data reached none.")
    return plan


def calibrated_linears(targets: list[Target]) -> dict[nn.Module, bool]:
    """Returns the linears that learn from the float model's activations, and for each whether it is w8a8."""
    return {
        each.distinct[0].module: each.format.name == "w8a8"
        for each in targets
        if not any(slot.is_stack or isinstance(slot.module, nn.Embedding) for slot in each.distinct)
        if needs_float_model(each.format)
    }


def needs_float_model(format: Format) -> bool:
    return format.name == "w8a8" or (format.code_bits < 8 and not isinstance(format, RotatedFormat))


def calibrate(model: nn.Module, targets: list[Target], config: LowBitConfig, data: Any) -> Calibration:
    """Runs the data through the float model, and changes nothing."""
    wanted = calibrated_linears(targets)
    if not wanted:
        raise ValueError(
            "calibration applies to float linears on their way to w8a8 or to under 8 bits, and there are none."
        )
    statistics = gather(model, wanted, data)
    plan = plan_smoothing(model, {module: each for module, each in statistics.items() if wanted[module]}, config)
    for module, each in statistics.items():
        if not wanted[module] and each.squares.any():
            relative = each.mean_square / each.mean_square.mean()
            plan.importance[module] = torch.clamp_min(relative, 1e-4)
    return plan
