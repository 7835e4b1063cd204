"""Loads, stores, norms and rotations that the kernels share. An absent tensor is None, and costs nothing."""

import triton
import triton.language as tl

LAYER_NORM = tl.constexpr(2)


@triton.jit
def fp16_at(at: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The index counts numbers and not bytes, so that the compiler sees neighbours and gives them to one warp."""
    return tl.load(at.to(tl.pointer_type(tl.float16)) + index).to(tl.float32)


@triton.jit
def bf16_at(at: tl.tensor, index: tl.tensor) -> tl.tensor:
    return (tl.load(at.to(tl.pointer_type(tl.int16)) + index).to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def load(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at, mask, 0.0).to(tl.float32)


@triton.jit
def load_biased(row: tl.tensor, bias: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    x = load(row + columns, mask)
    if bias is not None:
        x += load(bias + columns, mask)
    return x


@triton.jit
def _bf16_bits(x: tl.tensor) -> tl.tensor:
    """Rounds to the nearest even by integer operations, since Arc's A-series has no instruction for it."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


@triton.jit
def store(at: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    if at.dtype.element_ty == tl.bfloat16:
        tl.store(at.to(tl.pointer_type(tl.int16)), _bf16_bits(x).to(tl.int16), mask)
    else:
        tl.store(at, x, mask)


@triton.jit
def as_stored(x: tl.tensor, at: tl.tensor) -> tl.tensor:
    """Rounds numbers as a store through that pointer would."""
    if at.dtype.element_ty == tl.bfloat16:
        x = (_bf16_bits(x) << 16).to(tl.float32, bitcast=True)
    else:
        x = x.to(at.dtype.element_ty).to(tl.float32)
    return x


@triton.jit
def nearest_integer(x: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2**23 leaves the integer in the lowest bits. No compiler's fast math can undo it there."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-2 * tl.abs(x))
    # Near zero the quotient would lose its digits to the subtraction.
    return tl.where(tl.abs(x) < 0.05, x - x * x * x / 3, tl.where(x < 0, -1.0, 1.0) * (1 - decay) / (1 + decay))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    decay = tl.exp(-tl.abs(x))
    return tl.where(x < 0, decay, 1.0) / (1 + decay)


@triton.jit
def moments(
    x: tl.tensor, inside: tl.tensor, SIZE: tl.constexpr, NORM: tl.constexpr, EPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The mean that a norm takes away and the gain that it applies, for a vector that is zero where not `inside`."""
    mean = tl.zeros((1,), tl.float32)
    if NORM == LAYER_NORM:
        mean += tl.sum(x, 0) / SIZE
        x = tl.where(inside, x - mean, 0.0)
    return mean, 1 / tl.sqrt(tl.sum(x * x, 0) / SIZE + EPS)


@triton.jit
def affine(
    x: tl.tensor, weight: tl.tensor, shift: tl.tensor, columns: tl.tensor, inside: tl.tensor, OFFSET: tl.constexpr
) -> tl.tensor:
    if weight is not None:
        x *= load(weight + columns, inside) + OFFSET
    if shift is not None:
        x += load(shift + columns, inside)
    return tl.where(inside, x, 0.0)


@triton.jit
def normalized(
    x: tl.tensor, weight: tl.tensor, shift: tl.tensor, columns: tl.tensor,
    SIZE: tl.constexpr, NORM: tl.constexpr, EPS: tl.constexpr, OFFSET: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if NORM > 0:
        mean, gain = moments(x, columns < SIZE, SIZE, NORM, EPS)
        x = affine((x - mean) * gain, weight, shift, columns, columns < SIZE, OFFSET)
    return x


@triton.jit
def rotate_blocks(x: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """The rotation of formats/rotated.py, on each 32 of SPAN numbers."""
    for _ in tl.static_range(5):
        even, odd = tl.split(tl.reshape(x, (SPAN // 32, 16, 2)))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (SPAN,))
    return x * 32**-0.5


@triton.jit
def store_inputs(
    row: tl.tensor, x: tl.tensor, rotation: tl.tensor, columns: tl.tensor, end: tl.tensor, SPAN: tl.constexpr
) -> None:
    """Stores the `columns` before `end` of a matmul's input. A `rotation` scales them, and fills their last block."""
    if rotation is not None:
        x = rotate_blocks(tl.where(columns < end, x, 0.0) * load(rotation + columns, columns < end), SPAN)
        store(row + columns, x, columns < (end + 31) // 32 * 32)
    else:
        store(row + columns, x, columns < end)
