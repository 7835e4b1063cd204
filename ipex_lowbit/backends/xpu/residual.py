"""A sublayer's update of the residual, and the next sublayer's norm."""

from torch import Tensor

from ...formats.rotated import rotate
from ...spec import Norm
from ..torch.ops import normalize
from ..verification import verified
from .device import kernels
from .operands import Inputs, Update
from .self_test.samples import Pairs, Samples, path_name

_WIDEST = 32768  # The kernel holds a whole row in registers.


def _normalized(norm: Norm | None, x: Tensor) -> Tensor:
    return x if norm is None else normalize(norm, x)


def _in_torch(
    x: Tensor | None, update: Update | None, norm: Norm | None, rotation: Tensor | None
) -> tuple[Tensor, Tensor]:
    if update is not None:
        (values, bias), dtype = update.outputs, (update.outputs.values if x is None else x).dtype
        change = _normalized(update.norm, values.float() + (0 if bias is None else bias)) * update.multiplier
        row_scale = None if update.row_scale is None else update.row_scale[:, None]
        for factor in (row_scale, update.scale, None if update.gate is None else update.gate.tanh()):
            change = change if factor is None else change * factor
        x = _normalized(update.sum_norm, change if x is None else x + change)
        x = (x if update.sum_scale is None else x * update.sum_scale).to(dtype)
    assert x is not None
    inputs = _normalized(norm, x.float())
    return x, (inputs if rotation is None else rotate(inputs * rotation)).to(x.dtype)


def _compare(like: Tensor, has_x: bool, update: Update | None, norm: Norm | None, rotation: Tensor | None) -> Pairs:
    samples, tokens = Samples(like.device, like.dtype), 2
    if update is not None:
        update = Update(
            samples.outputs(update.outputs, tokens),
            samples.norm(update.norm),
            None if update.row_scale is None else samples(tokens, dtype=update.row_scale.dtype),
            samples.like(update.scale, 1),
            samples.like(update.gate, 1),
            update.multiplier,
            samples.norm(update.sum_norm),
            samples.like(update.sum_scale, 1),
        )
    x = samples(tokens, like.shape[1], mean=0.5) if has_x else None
    arguments = x, update, samples.norm(norm), samples.like(rotation, 1)
    return list(zip(kernels().add_and_normalize(*arguments), _in_torch(*arguments), strict=True))


def add_and_normalize(
    x: Tensor | None, update: Update | None, norm: Norm | None = None, rotation: Tensor | None = None
) -> tuple[Tensor, Inputs]:
    """Returns the [tokens, width] residual after the update, and its norm as the input of a linear.

    Without x the residual starts from zero. `rotation` is the linear's `input_scale`, if its format is a rotated one.
    """
    like = update.outputs.values if x is None and update is not None else x
    assert like is not None
    if update is None and norm is None and rotation is None:
        return like, Inputs(like)
    traits = {} if update is None else update._asdict() | {"outputs": update.outputs.bias, "multiplier": None}
    path = path_name(
        "The Triton residual and norm", like.dtype, width=like.shape[1], residual=x, update=update is not None,
        bias=traits.pop("outputs", None), **traits, next_norm=norm, rotation=rotation,
    )  # fmt: skip
    works = like.shape[1] <= _WIDEST and verified(
        path, like.device, lambda: _compare(like, x is not None, update, norm, rotation)
    )
    total, inputs = (kernels().add_and_normalize if works else _in_torch)(x, update, norm, rotation)
    return total, Inputs(inputs, rotation is not None)
