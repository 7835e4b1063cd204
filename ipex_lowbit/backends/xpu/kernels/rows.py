"""Reading and writing the cache rows of state/codecs.py. Small floats are converted by integer operations."""

import triton
import triton.language as tl

from ....state.codecs import CODECS, Codec, padded
from .numbers import bf16_at, load, nearest_integer, store

FP32, FP16, BF16, INT8, FP8, INT4 = map(tl.constexpr, range(len(CODECS)))


def row_constants(head_dim: int, codec: Codec = CODECS["fp32"], outlier_count: int = 0) -> dict[str, int]:
    """ROW is the bytes of a row without outlier channels, and SPAN the channels that a kernel holds."""
    return {
        "CODEC": list(CODECS).index(codec.name),
        "DIM": padded(head_dim),
        "SPAN": triton.next_power_of_2(padded(head_dim)),
        "ROW": codec.row_size(head_dim) * codec.dtype.itemsize,
        "OUTLIERS": outlier_count,
    }


@triton.jit
def store_fp16(at: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    bounded = tl.where(x > 65504, 65504.0, tl.where(x < -65504, -65504.0, x))
    tl.store(at.to(tl.pointer_type(tl.float16)), bounded.to(tl.float16), mask)


@triton.jit
def _signs(i: tl.tensor, j: tl.tensor) -> tl.tensor:
    bits = i & j
    return 1.0 - 2.0 * ((bits ^ (bits >> 1) ^ (bits >> 2) ^ (bits >> 3) ^ (bits >> 4)) & 1)


@triton.jit
def hadamard(x: tl.tensor, DIM: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    """Rotates within each 16 channels, and then across the groups of 16 in each run."""
    RUN: tl.constexpr = (DIM & -DIM) // 16
    lane, part = tl.arange(0, 16), tl.arange(0, SPAN // 16)
    x = tl.sum(tl.reshape(x, (SPAN // 16, 1, 16)) * _signs(lane[:, None], lane[None, :])[None, :, :], 2)
    across = tl.where(
        part[:, None] // RUN == part[None, :] // RUN, _signs(part[:, None] % RUN, part[None, :] % RUN), 0.0
    )
    # Summed over the middle axis, the compiler would take this for a matmul and do it in TF32.
    return tl.reshape(tl.sum(across[:, :, None] * x[:, None, :], 0), (SPAN,)) * (16 * RUN) ** -0.5


@triton.jit
def take_outliers(
    x: tl.tensor, outliers: tl.tensor, OUTLIERS: tl.constexpr, SPAN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A head with its outlier channels zeroed, and those channels in 32 lanes."""
    slot = tl.arange(0, 32)
    chosen = tl.load(outliers + slot, slot < OUTLIERS, -1)[:, None] == tl.arange(0, SPAN)[None, :]
    return tl.where(tl.max(chosen.to(tl.int32), 0) > 0, 0.0, x), tl.sum(tl.where(chosen, x[None, :], 0.0), 1)


@triton.jit
def _write_scales(at: tl.tensor, scales: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Stores scales as bf16, rounded away from zero, and returns their inverses."""
    bits = (scales.to(tl.int32, bitcast=True) + 0xFFFF) & -0x10000
    stored = bits.to(tl.float32, bitcast=True)
    store(at.to(tl.pointer_type(tl.bfloat16)), tl.where(scales == scales, stored, scales), mask)
    tiny = tl.abs(stored) < 1e-36
    return tl.where(tiny, 0.0, 1 / tl.where(tiny, 1.0, stored))


@triton.jit
def write_row(row: tl.tensor, x: tl.tensor, CODEC: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr) -> None:
    d, one = tl.arange(0, SPAN), tl.arange(0, 1)
    if CODEC == FP32:
        tl.store(row.to(tl.pointer_type(tl.float32)) + d, x, d < DIM)
    elif CODEC == FP16:
        store_fp16(row + 2 * d, x, d < DIM)
    elif CODEC == BF16:
        store(row.to(tl.pointer_type(tl.bfloat16)) + d, x, d < DIM)
    elif CODEC == INT4:
        parts, part = tl.reshape(hadamard(x, DIM, SPAN), (SPAN // 16, 16)), tl.arange(0, SPAN // 16)
        low, high = tl.min(parts, 1), tl.max(parts, 1)
        gains = _write_scales(row + DIM // 2 + 2 * part, tl.where(high < -low, low, high) / -8, part < DIM // 16)
        nibbles = nearest_integer(tl.minimum(tl.maximum(parts * gains[:, None], -8.0), 7.0)) & 15
        pairs = tl.sum(tl.reshape(nibbles, (SPAN // 16, 2, 8)) << (4 * tl.arange(0, 2))[None, :, None], 1)
        tl.store(row + 8 * part[:, None] + tl.arange(0, 8)[None, :], pairs.to(tl.uint8), (part < DIM // 16)[:, None])
    else:
        x = hadamard(x, DIM, SPAN)
        x *= _write_scales(
            row + DIM + one, tl.max(tl.abs(x), 0, keep_dims=True) / (127.0 if CODEC == INT8 else 1.75), one == 0
        )
        if CODEC == INT8:
            codes = nearest_integer(x)
        else:  # Rounded to three mantissa bits, the number is an fp16 whose bits 7 to 13 are the E4M3's.
            binade = tl.maximum((x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True), 2.0**-14)
            rounded = nearest_integer(x * (8 / binade)).to(tl.float32) * (binade / 8)
            half = rounded.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
            codes = ((half >> 7) & 0x7F) | ((half >> 8) & 0x80)
        tl.store(row + d, (codes & 255).to(tl.uint8), d < DIM)


@triton.jit
def read_rows(
    rows: tl.tensor, CODEC: tl.constexpr, DIM: tl.constexpr, SPAN: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    """Reads [KEYS, SPAN] numbers in the stored basis, with zeros past DIM."""
    d = tl.arange(0, SPAN)[None, :]
    if CODEC < INT8:
        TYPE: tl.constexpr = tl.float32 if CODEC == FP32 else tl.float16 if CODEC == FP16 else tl.bfloat16
        # Told that these rows are aligned, the compiler reads 16 bytes at a time.
        x = load(tl.multiple_of(rows.to(tl.pointer_type(TYPE)), 16)[:, None] + d, d < DIM)
    else:  # These rows are aligned to two bytes only.
        PAIRS: tl.constexpr = SPAN // 4 if CODEC == INT4 else SPAN // 2
        pair, end = tl.arange(0, PAIRS)[None, :], DIM * PAIRS // SPAN
        pairs = tl.load(rows[:, None].to(tl.pointer_type(tl.int16)) + pair, pair < end, 0).to(tl.int32)
        if CODEC == INT4:
            scales = bf16_at(rows[:, None] + DIM // 2, tl.minimum(pair, end - 1) // 4)
            low = tl.join(((pairs << 28) >> 28) * scales, ((pairs << 20) >> 28) * scales)
            high = tl.join(((pairs << 24) >> 28) * scales, ((pairs << 16) >> 28) * scales)
            halves = tl.reshape(tl.join(low, high), (KEYS, SPAN // 16, 8, 2))
            x = tl.reshape(tl.permute(halves, (0, 1, 3, 2)), (KEYS, SPAN))
        else:
            codes = tl.reshape(tl.join((pairs << 24) >> 24, pairs >> 8), (KEYS, SPAN))
            if CODEC == FP8:
                codes = ((codes << 7) & -0x4001).to(tl.int16).to(tl.float16, bitcast=True)
            x = codes.to(tl.float32) * bf16_at(rows[:, None] + DIM, 0)
    return x
