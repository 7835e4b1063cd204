"""Judges rounded numbers one by one. A number may round either way only if it is within float error of a boundary."""

import torch
import torch.nn.functional as F
from scipy.linalg import block_diag, hadamard


def assert_between(got, one, other):
    inside = (torch.minimum(one, other) <= got) & (got <= torch.maximum(one, other))
    assert inside.all(), f"{int((~inside).sum())} of {inside.numel()} numbers are not rounded to the nearest"


def assert_rows_encode(codec, rows, exact, outliers=None, slack=1e-6):
    """The cache's `rows` are `exact`, moved by at most `slack` times its row's largest number, and then rounded."""
    exact = F.pad(exact.double(), (0, -exact.shape[-1] % 16))
    dim, play = exact.shape[-1], slack * exact.abs().amax(-1, keepdim=True)
    assert rows.shape[:-1] == exact.shape[:-1]
    if not codec.quantized:
        return assert_between(rows, (exact - play).to(codec.dtype), (exact + play).to(codec.dtype))
    code_bytes, end = dim * codec.code_bits // 8, codec.row_size(dim)
    if outliers is not None:
        index = outliers.long()[None, :, None].expand(*exact.shape[:-1], -1)
        apart, exact = exact.gather(-1, index), exact.scatter(-1, index, 0)
        assert_between(rows[..., end:].view(torch.float16), (apart - play).half(), (apart + play).half())
    run = dim & -dim
    rotated = exact @ torch.from_numpy(block_diag(*[hadamard(run) / run**0.5] * (dim // run)))
    scales = rows[..., code_bytes:end].view(torch.bfloat16).double()[..., None]
    groups, play = rotated.unflatten(-1, (scales.shape[-2], -1)), play[..., None]

    # A scale takes its group's largest number to the peak code, and is rounded up to bf16. 4 bits peak at -8.
    peak = {"sym_int8": 127, "fp8_e4m3": 1.75, "sym_int4": 8}[codec.name]
    largest = groups.abs().amax(-1, keepdim=True)
    assert_between(scales.abs() * peak, largest - play, (largest + play) * (1 + 2**-7))
    if codec.name == "sym_int4":
        assert ((groups * -scales.sign()).amax(-1, keepdim=True) >= largest - 2 * play).all()

    def nearest(x):
        if codec.name == "fp8_e4m3":
            return (x * 256).clamp(-448, 448).to(torch.float8_e4m3fn).double() / 256
        return x.round().clamp(*((-8, 7) if codec.name == "sym_int4" else (-127, 127)))

    codes = codec.from_codes(rows[..., :code_bytes].unflatten(-1, (scales.shape[-2], -1))).double()
    assert_between(codes, *(nearest(((groups + each) / scales).nan_to_num(0, 0, 0)) for each in (-play, play)))
