"""Chooses the input scales of the rotated formats, from a draft of the model that is packed without data.

Input j is divided by E[x_j^2] ** 0.15 / mean(W[:, j]^2) ** 0.25, and its weights are multiplied to match. With plain
rounding, 0.25 would be best for both. Error feedback spares the loud inputs too, which leaves the divisors less to do.
"""

import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ...formats import FORMATS, Format, RotatedFormat
from ...formats.matrix import PackedMatrix
from ...nn.slots import Slot, named_slots
from ..config import LowBitConfig
from ..selection import Rotation, Target
from .moments import ExpertMoments, Moments, gather_moments
from .own_text import require_own_text, sample_text

_PANELS_READ = 32  # This many, spread over a matrix, give the size of its columns closely enough.
_QUIETEST = 0.2  # A channel that is quiet in the data need not be so in use, so each gets this share of the median.


def is_rotated(format: Format | str | None) -> bool:
    return isinstance(FORMATS.get(format) if isinstance(format, str) else format, RotatedFormat)


def draft_format(name: Any) -> Any:
    """A rotated model's embeddings are iq4_nl."""
    return "sym_int4" if is_rotated(name) or name == "iq4_nl" else name


def draft_config(config: LowBitConfig) -> LowBitConfig:
    overrides = {pattern: draft_format(name) for pattern, name in config.overrides.items()}
    return LowBitConfig(
        draft_format(config.low_bit), True, config.modules_to_not_convert, config.cpu_embedding, overrides=overrides
    )


def _relative(squares: Tensor) -> Tensor:
    """Lifts the quietest channels, and scales to a mean of about 1."""
    squares = squares / squares.mean(-1, keepdim=True).clamp_min(1e-36)
    return squares + _QUIETEST * squares.median(-1, keepdim=True).values + 1e-8


def _column_squares(matrix: PackedMatrix) -> Tensor:
    panels = matrix.format.panels(matrix.packed(), matrix.cols)
    rows = matrix.format.decode(panels[:: -(-len(panels) // _PANELS_READ)])
    return _relative(rows[:, : matrix.cols].square().mean(0).cpu())


def _weight_squares(slot: Slot) -> Tensor:
    matrix, layout = slot.weight.matrix, slot.layout
    if layout.groups is None or layout.stack is None:
        return _column_squares(matrix)
    return torch.stack([_column_squares(matrix.expert(each, layout.stack[1])) for each in range(layout.groups)])


def _rotation(slots: list[Slot], moments: Moments | ExpertMoments | None) -> Rotation:
    weights = torch.stack([_weight_squares(slot) for slot in slots]).mean(0)
    inputs = torch.ones_like(weights) if moments is None else _relative(moments.mean_square)
    logs = 0.25 * weights.log() - 0.15 * inputs.log()
    # Random signs keep inputs that all lean one way from adding up in one place of the rotation.
    signs = torch.randint(2, logs.shape[-1:], generator=torch.Generator("cpu").manual_seed(0), device="cpu") * 2 - 1
    scale = (logs - logs.mean(-1, keepdim=True)).exp() * signs
    if moments is None:
        return Rotation(scale, scale.square()[..., None, :])
    correlated = moments.correlated * moments.mean_square.mean(-1)[..., None, None].clamp_min(1e-36).rsqrt()
    alone = (inputs - correlated.square().sum(-2)).clamp_min(1e-8)
    return Rotation(scale, torch.cat([(alone * scale.square())[..., None, :], correlated * scale[..., None, :]], -2))


def plan_rotations(draft: nn.Module, targets: list[Target], data: Any) -> dict[str, Rotation]:
    """Returns a rotation for each rotated target, by name. With no data the draft writes its own."""
    held = dict(named_slots(draft, remove_duplicate=False))
    rotated = [each for each in targets if is_rotated(each.format) and held[each.name].packed is not None]
    if not rotated:
        return {}
    if data is None:
        require_own_text(draft, rotated[0].format.name)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # What the draft warns of is not about the model that the caller gets.
            data = sample_text(draft)
    slots = {each.name: held[each.name] for each in rotated}
    moments = gather_moments(draft, slots.values(), data)
    if not moments:
        raise ValueError(
            f"The calibration data reached none of the matrices that are to be {rotated[0].format}, such as "
            f"{rotated[0].name}. Pass calibration= with inputs that use them."
        )
    groups = defaultdict[Any, list[str]](list)
    for name, slot in slots.items():
        groups[moments.get(slot, name)].append(name)
    if unreached := [name for name, slot in slots.items() if slot not in moments]:
        warnings.warn(
            f"The calibration data never reached {len(unreached)} of the matrices, such as {unreached[0]}, so they are "
            "rounded less accurately. Pass calibration= with inputs that use them.",
            stacklevel=2,
        )
    plan: dict[str, Rotation] = {}
    for names in groups.values():
        plan |= dict.fromkeys(names, _rotation([slots[name] for name in names], moments.get(slots[names[0]])))
    return plan
