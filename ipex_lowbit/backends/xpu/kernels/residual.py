"""All that lies between one sublayer's last matmul and the next one's first, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from ....formats import BLOCK
from ....spec import Norm
from ..operands import Outputs, Update
from . import launcher
from .launcher import norm_arguments, rows, vector
from .numbers import as_stored, load, load_biased, normalized, store, store_inputs, tanh


@triton.jit
def _add_and_normalize(
    total: tl.tensor, inputs: tl.tensor, x: tl.tensor, x_stride: tl.tensor, update: tl.tensor, update_stride: tl.tensor,
    bias: tl.tensor, row_scale: tl.tensor, scale: tl.tensor, gate: tl.tensor, sum_scale: tl.tensor, rotation: tl.tensor,
    post_weight: tl.tensor, post_shift: tl.tensor, sum_weight: tl.tensor, sum_shift: tl.tensor,
    next_weight: tl.tensor, next_shift: tl.tensor,
    POST_NORM: tl.constexpr, POST_EPS: tl.constexpr, POST_OFFSET: tl.constexpr,
    SUM_NORM: tl.constexpr, SUM_EPS: tl.constexpr, SUM_OFFSET: tl.constexpr,
    NEXT_NORM: tl.constexpr, NEXT_EPS: tl.constexpr, NEXT_OFFSET: tl.constexpr,
    MULTIPLIER: tl.constexpr, WIDTH: tl.constexpr, INPUT_WIDTH: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    inside, y = d < WIDTH, tl.zeros((SPAN,), tl.float32)
    if x is not None:
        y = load(x + token * x_stride + d, inside)
    if update is not None:
        change = load_biased(update + token * update_stride, bias, d, inside)
        change = normalized(change, post_weight, post_shift, d, WIDTH, POST_NORM, POST_EPS, POST_OFFSET)
        if row_scale is not None:
            change *= tl.load(row_scale + token).to(tl.float32)
        if scale is not None:
            change *= load(scale + d, inside)
        if gate is not None:
            change *= tanh(tl.load(gate).to(tl.float32))
        y = normalized(y + change * MULTIPLIER, sum_weight, sum_shift, d, WIDTH, SUM_NORM, SUM_EPS, SUM_OFFSET)
        if sum_scale is not None:
            y *= tl.load(sum_scale).to(tl.float32)
        y = as_stored(y, total)
        store(total + token * WIDTH + d, y, inside)
    if inputs is not None:
        y = normalized(y, next_weight, next_shift, d, WIDTH, NEXT_NORM, NEXT_EPS, NEXT_OFFSET)
        store_inputs(inputs + token * INPUT_WIDTH, y, rotation, d, WIDTH, SPAN)


def add_and_normalize(
    x: Tensor | None, update: Update | None, norm: Norm | None, rotation: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the updated residual, and the input that `norm` and `rotation` make of it."""
    like = x if x is not None else update.outputs.values  # type: ignore[union-attr]
    (tokens, width), given = like.shape, update or Update(Outputs(like))
    total = like if update is None else like.new_empty(tokens, width)
    input_width = width if rotation is None else width + -width % BLOCK
    inputs = None if norm is None and rotation is None else like.new_empty(tokens, input_width)
    span = max(triton.next_power_of_2(width), BLOCK)
    launcher.launch(
        _add_and_normalize, (tokens,), total, inputs, *((None, 0) if x is None else rows(x)),
        *((None, 0) if update is None else rows(given.outputs.values)), vector(given.outputs.bias, width, like),
        vector(given.row_scale, tokens, like), vector(given.scale, width, like), vector(given.gate, 1, like),
        vector(given.sum_scale, 1, like), vector(rotation, width, like),
        **norm_arguments("post", given.norm, width, like), **norm_arguments("sum", given.sum_norm, width, like),
        **norm_arguments("next", norm, width, like),
        MULTIPLIER=float(given.multiplier), WIDTH=width, INPUT_WIDTH=input_width, SPAN=span,
        threads=min(max(span // 4, 128), 512),
    )  # fmt: skip
    return total, total if inputs is None else inputs
