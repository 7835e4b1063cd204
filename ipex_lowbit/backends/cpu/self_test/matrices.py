"""Tests the matmuls, the embedding lookup and the quantizer, in every format and dtype."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ....formats import BLOCK, FORMATS, Format, RotatedFormat
from ....formats.rotated import rotate
from .. import header, structs
from ..functions import Core
from .samples import UNROUNDED, Matrix, Samples, require_close, require_done, unwritten

# Five panels are one task of the one-token matmul and two left over. The last panel and the last block are partial.
_SHAPE = _ROWS, _COLS = 72, 72
# Each height of a tile is a kernel of its own, and from 24 tokens on most weights are decoded in advance.
_TOKENS = (*range(1, 9), 31)
_SUM_ERROR = 2e-6  # The error of a float32 sum, against the sum of its terms' sizes.
# Candidates of the scale search that tie leave errors up to 8% apart, once the scale is rounded to fp16.
_TIE = 0.1


def check(core: Core, samples: Samples) -> None:
    x, bias = _Activations(samples), samples.uniform(-1, 1, _ROWS).bfloat16()
    for dtype in header.DTYPES:
        weights = samples.weights(*_SHAPE).to(dtype)
        matrix = structs.dense_matrix(weights, bias.to(dtype), _SHAPE)
        _check_matmul(core, f"dense {dtype}", matrix, x.by_block, x.by_block.double(), weights.double(), bias)
    for format in FORMATS.values():
        sample = samples.matrix(format, *_SHAPE)
        if format.name == "w8a8":
            _check_w8a8(core, format, sample, x, bias)
        elif isinstance(format, RotatedFormat):
            _check_rotated(core, format, sample, samples, bias)
        else:
            matrix = structs.packed_matrix(format, sample.packed, _SHAPE, bias)
            seen = x.by_block.double() if format.name in UNROUNDED else x.rounded_by_block
            _check_matmul(core, format.name, matrix, x.by_block, seen, sample.multiplied, bias)
            _check_lookup(core, format, matrix, sample.values)
        if format.has_native_quantizer:
            _check_quantizer(core, format, samples)
    if core.level_name == "amx":
        _check_amx(core, samples)


def _check_amx(core: Core, samples: Samples) -> None:
    """Long rows and several tiles of tokens must give the very bits that the vector kernels give for fewer tokens."""
    shape, tokens, few = (40, 420), 37, 15
    x, dtype = samples.uniform(-1, 1, tokens, shape[1]), header.DTYPES[torch.float32]
    scales = {"input_scale": samples.uniform(1, 1, shape[1]), "static_scale": samples.uniform(0, 0, 1)}
    for format in (FORMATS[name] for name in ("sym_int8", "asym_int4", "w8a8")):
        packed = samples.matrix(format, *shape).packed
        matrix = structs.packed_matrix(format, packed, shape, None, scales if format.scales_inputs else {})
        whole, apart, what = *unwritten(2, tokens, shape[0], dtype=torch.float32), f"the {format} matmul on AMX"
        for given, y in ((x, whole), *zip(x.split(few), apart.split(few), strict=True)):
            require_done(core.linear(1, matrix, given.data_ptr(), y.data_ptr(), dtype, len(given)), what)
        require_close(whole, apart.double(), 0, what)


class _Activations:
    """Numbers that every dtype holds exactly, and whose rounding to int8 has no ties."""

    def __init__(self, samples: Samples) -> None:
        shape = (sum(_TOKENS), _COLS)
        codes = samples.integers(-127, 127, *shape).double()
        codes[:, ::BLOCK] = codes[-1] = 127
        codes[-2] = -127
        fractions = samples.integers(-1, 1, *shape).double() / 4 * (codes.abs() < 60)
        steps = torch.exp2(samples.integers(-8, -5, shape[0], _COLS // BLOCK + 1).double())
        steps = steps[..., None].expand(-1, -1, BLOCK).flatten(1)[:, :_COLS]
        self.codes, self.unrounded, self.token_steps = codes, codes + fractions, steps[:, :1]
        self.by_block, self.rounded_by_block = self.unrounded * steps, codes * steps
        self.channel_scales = torch.exp2(samples.integers(-1, 1, _COLS).float())


def _check_w8a8(core: Core, format: Format, sample: Matrix, x: _Activations, bias: Tensor) -> None:
    for name, static_step, steps in (("w8a8", 0, x.token_steps), ("static w8a8", 1 / 64, 1 / 64)):
        scales = {"input_scale": x.channel_scales, "static_scale": torch.tensor([static_step], dtype=torch.float32)}
        matrix = structs.packed_matrix(format, sample.packed, _SHAPE, bias, scales)
        _check_matmul(core, name, matrix, x.unrounded * steps / x.channel_scales, x.codes * steps, sample.values, bias)


def _check_rotated(core: Core, format: RotatedFormat, sample: Matrix, samples: Samples, bias: Tensor) -> None:
    """The inputs rotate to whole numbers that need no rounding.

    In each block the first eight inputs give four numbers of 127 among small ones, and the others add noise to those.
    """
    x = samples.integers(-2, 2, sum(_TOKENS), _COLS).double()
    x[:, ::BLOCK] = 0
    x += 14 * (torch.arange(_COLS) % BLOCK < 8)
    peaks = (rotate(x) * BLOCK**0.5).unflatten(1, (-1, BLOCK)).amax(2).round()
    x[:, ::BLOCK] += 127 - peaks  # The first input of a block adds to every rotated one.
    x[::2] *= -1
    scales = torch.exp2(samples.integers(-1, 1, _COLS).float())
    matrix = structs.packed_matrix(format, sample.packed, _SHAPE, bias, {"input_scale": scales})
    _check_matmul(core, format.name, matrix, x / 64 / scales, x / 64, sample.values, bias)


def _check_matmul(
    core: Core, name: str, matrix: header.Linear, x: Tensor, seen: Tensor, weights: Tensor, bias: Tensor
) -> None:
    """`seen` is `x` after the rounding that the format applies."""
    expected = seen @ weights.T + bias
    sum_error = _SUM_ERROR * (seen.abs().sum(1, keepdim=True) * weights.abs().amax(1) + bias.abs())
    for dtype, number in header.DTYPES.items():
        given, y = x.to(dtype), unwritten(len(x), _ROWS, dtype=dtype)
        bound, first = sum_error + torch.finfo(dtype).eps * expected.abs(), 0
        for tokens in _TOKENS:
            rows = (each.data_ptr() + first * each.stride(0) * dtype.itemsize for each in (given, y))
            require_done(core.linear(1, matrix, *rows, number, tokens), f"the {name} matmul on {dtype}")
            first += tokens
        for kind, part in (("one-token", slice(1)), ("many-token", slice(1, None))):
            require_close(y[part], expected[part], bound[part], f"the {kind} {name} matmul on {dtype}")


def _check_lookup(core: Core, format: Format, table: header.Linear, values: Tensor) -> None:
    ids, expected = torch.arange(_ROWS - 1, -1, -1), values.flip(0)
    codebook = structs.codebook(format)
    for dtype, number in header.DTYPES.items():
        rows, what = unwritten(*_SHAPE, dtype=dtype), f"the {format} embedding lookup (gather) to {dtype}"
        require_done(core.gather(1, table, codebook, ids.data_ptr(), _ROWS, rows.data_ptr(), number), what)
        require_close(rows, expected.to(dtype).double(), 0, what)


def _check_quantizer(core: Core, format: Format, samples: Samples) -> None:
    shape = _, cols = 19, 40
    # Each dtype holds these weights exactly.
    weights = samples.weights(*shape).bfloat16().half().float()
    importance = samples.uniform(0.1, 1, cols).square()
    reference = format.quantize(weights, importance)
    passed, (table, _) = reference, structs.importance_table(format, importance, cols)
    assert table is not None
    for dtype, number in header.DTYPES.items():
        source, packed, what = weights.to(dtype), torch.zeros_like(reference), f"the {format} quantizer on {dtype}"
        target = structs.packed_matrix(format, packed, shape)
        require_done(core.quantize(1, target, source.data_ptr(), number, table.data_ptr()), what)
        if not torch.equal(packed, passed):
            _require_as_good(format, packed, reference, weights, importance, what)
            passed = packed


def _require_as_good(
    format: Format, packed: Tensor, reference: Tensor, weights: Tensor, importance: Tensor, what: str
) -> None:
    """Two candidates of the scale search can tie, so a block may differ if it is about as close to its weights."""
    cols = weights.shape[1]
    got, expected = (format.dequantize(each, cols).double() for each in (packed, reference))
    if format.code_bits > 8 or format.name in ("sym_int8", "w8a8"):  # These have no search.
        return require_close(got, expected, 0, what)

    def blocks(values: Tensor) -> Tensor:
        return F.pad(values.double(), (0, -cols % BLOCK)).unflatten(-1, (-1, BLOCK))

    squares = blocks(weights).square()
    cost = blocks(importance) * (1 if format.scales_inputs else (squares + squares.mean(-1, keepdim=True)).sqrt())
    got, expected = ((cost * blocks(each - weights).square()).sum(-1).sqrt() for each in (got, expected))
    require_close(got, expected, _TIE * expected, what)
