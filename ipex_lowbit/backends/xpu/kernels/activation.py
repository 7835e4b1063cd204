"""All that lies between an MLP's two matmuls, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from ....formats import BLOCK
from ....spec import ClampedSwiGLU
from ....spec.probes import ACTIVATIONS
from ..operands import Outputs
from . import launcher
from .numbers import load, rotate_blocks, sigmoid, store

_NAMES = list(ACTIVATIONS)
SILU, GELU, GELU_TANH, QUICK_GELU, RELU, RELU_SQUARED = map(tl.constexpr, range(len(_NAMES)))
_SPAN = 512


@triton.jit
def _activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == SILU:
        x *= sigmoid(x)
    elif ACTIVATION == GELU:
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == GELU_TANH:
        x *= sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == QUICK_GELU:
        x *= sigmoid(1.702 * x)
    elif ACTIVATION == RELU:
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == RELU_SQUARED:
        x = tl.where(x < 0, 0.0, x * x)
    return x


@triton.jit
def _activate(
    out: tl.tensor, experts: tl.tensor, rotation: tl.tensor, rotation_stride: tl.tensor,
    first: tl.tensor, first_stride: tl.tensor, first_bias: tl.tensor, first_bias_stride: tl.tensor,
    second: tl.tensor, second_stride: tl.tensor, second_bias: tl.tensor, second_bias_stride: tl.tensor,
    ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SHARPNESS: tl.constexpr, SHARE: tl.constexpr, STEP: tl.constexpr,
    WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    row, d = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside, source, expert = d < WIDTH, (tl.program_id(0) // SHARE).to(tl.int64), 0
    if experts is not None:
        expert = tl.load(experts + row)
    x = load(first + source * first_stride + d * STEP, inside)
    if first_bias is not None:
        x += load(first_bias + expert * first_bias_stride + d * STEP, inside)
    if second is not None:
        factor = load(second + source * second_stride + d * STEP, inside)
        if second_bias is not None:
            factor += load(second_bias + expert * second_bias_stride + d * STEP, inside)
        if LIMIT > 0:
            x = tl.where(x > LIMIT, LIMIT, x)
            x *= sigmoid(x * SHARPNESS) * (
                tl.where(factor > LIMIT, LIMIT, tl.where(factor < -LIMIT, -LIMIT, factor)) + 1
            )
        else:
            x = _activated(x, ACTIVATION) * factor
    else:
        x = _activated(x, ACTIVATION)
    if rotation is not None:
        x = rotate_blocks(x * load(rotation + expert * rotation_stride + d, inside), SPAN)
    store(out + row * OUT_WIDTH + d, x, d < OUT_WIDTH)


def _arguments(outputs: Outputs | None, step: int) -> tuple[Tensor | None, int, Tensor | None, int]:
    if outputs is None:
        return None, 0, None, 0
    values, bias = outputs
    if step == 1:
        values = launcher.rows(values)[0]
        if bias is not None:
            bias = launcher.vector(bias, values.shape[1], values) if bias.ndim == 1 else launcher.rows(bias)[0]
    return values, values.stride(0), bias, 0 if bias is None or bias.ndim == 1 else bias.stride(0)


def activate(
    activation: str | ClampedSwiGLU | None,
    first: Outputs,
    second: Outputs | None,
    rotation: Tensor | None,
    experts: Tensor | None,
) -> Tensor:
    """Returns activation(first) * second, scaled and rotated if there is a `rotation`.

    With `experts` there is one row for each of them, which picks its own row of a bias or a rotation that has several.
    If there are more of those than rows of `first`, each row serves as many in turn.
    """
    like, given = first.values, [each for pair in (first, second or ()) for each in pair if each is not None]
    count, width = len(like if experts is None else experts), like.shape[1]
    step = like.stride(1) if all(each.stride(-1) == like.stride(1) for each in given) else 1
    out = like.new_empty(count, width if rotation is None else width + -width % BLOCK)
    limit, sharpness = activation if isinstance(activation, ClampedSwiGLU) else (0, 0)
    launcher.launch(
        _activate, (count, triton.cdiv(width, _SPAN)), out, experts,
        None if rotation is None else rotation.contiguous(),
        0 if rotation is None or rotation.ndim == 1 else width, *_arguments(first, step), *_arguments(second, step),
        ACTIVATION=_NAMES.index(activation) if isinstance(activation, str) else -1,
        LIMIT=float(limit), SHARPNESS=float(sharpness), SHARE=count // len(like), STEP=step,
        WIDTH=width, OUT_WIDTH=out.shape[1], SPAN=_SPAN,
    )  # fmt: skip
    return out
