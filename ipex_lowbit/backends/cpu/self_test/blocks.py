"""Tests the block kernel: each case goes through it in a few calls, as a prompt and then as decoding would."""

import torch
from torch import Tensor

from ....kv.layer import KVLayer
from ....state.codecs import CODECS, QuantizedCodec, hadamard, padded
from ...call import LayerCall
from .. import structs
from ..functions import Core
from . import reference
from .cases import CASES, Case, block_of, call_of
from .samples import UNROUNDED, Samples, require_close, require_done

_FEW_TOKENS = 16
# Against the largest result: the error of float32 arithmetic, and of activations that are rounded to int8.
_FLOAT_ERROR, _INT8_ERROR = 2e-5, 4e-2
# The most that rounding can move a cached number, against the largest of its row.
_CACHE_ERROR = {"fp32": 0, "fp16": 2**-11, "bf16": 2**-8, "sym_int8": 1 / 250, "fp8_e4m3": 1 / 27, "sym_int4": 1 / 7.9}


def check(core: Core, samples: Samples) -> None:
    for case in CASES:
        _check_case(core, case, samples)


def _check_case(core: Core, case: Case, samples: Samples) -> None:
    block = block_of(case, samples)
    whole, cache, struct = call_of(case, block, samples), _empty_cache(case, samples), structs.block(block)
    tolerance = _FLOAT_ERROR if case.format in (None, *UNROUNDED) else _INT8_ERROR
    outputs, first = [], 0
    for tokens in case.calls:
        part, kind = slice(first, first := first + tokens), "few" if tokens <= _FEW_TOKENS else "many"
        what = f"the block with {case.name}, in {kind}-token attention,"
        call = _part_of(whole, part, cache)
        arguments, y = structs.call(call)
        y.fill_(torch.nan)
        step = core.block(1, struct, arguments, 0)
        while step > 0:  # On a busy machine even a small call pauses.
            step = core.block(1, struct, arguments, step)
        require_done(step, what)
        if cache is not None:
            cache.commit(call.new_keys)
        outputs.append((y, part, what))

    def stored(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Attention is judged on the rows that the kernel wrote, so that their rounding blurs nothing else."""
        if cache is None:
            return keys, values
        what = f"what the block with {case.name} caches"
        return (
            _checked_rows(cache, cache.key_rows, cache.wide, keys, tolerance, what),
            _checked_rows(cache, cache.value_rows, None, values, tolerance, what),
        )

    expected = reference.forward(block, whole, stored)
    bound = tolerance * expected.abs().amax(-1, keepdim=True) + torch.finfo(case.dtype).eps * expected.abs()
    for y, part, what in outputs:
        require_close(y, expected[:, part], bound[:, part], what)


def _empty_cache(case: Case, samples: Samples) -> KVLayer | None:
    if case.cache is None:
        return None

    def wide() -> Tensor | None:
        return (
            samples.uniform(0, 1, case.kv_heads, case.head_dim).argsort()[:, : case.wide].int() if case.wide else None
        )

    cache = KVLayer(CODECS[case.cache])
    cache.prepare((case.batch, case.kv_heads, case.head_dim, torch.device("cpu")), case.dtype, wide)
    return cache


def _part_of(whole: LayerCall, part: slice, cache: KVLayer | None) -> LayerCall:
    """The call for some of the tokens. Cross attention's source comes with the first of them."""
    x, rotary, mask, causal, _, keys, source, row_scale = whole
    if source is None:
        keys, new_keys = part.stop, part.stop - part.start
    else:
        source, new_keys = (None, 0) if part.start else (source, keys)
    rotary = None if rotary is None else (rotary[0][:, part], rotary[1][:, part])
    mask = None if mask is None else mask[:, :, part, :keys]
    row_scale = None if row_scale is None else row_scale[:, :, part]
    return LayerCall(x[:, part], rotary, mask, causal, cache, new_keys, source, row_scale)


def _checked_rows(
    cache: KVLayer, rows: Tensor, wide: Tensor | None, exact: Tensor, tolerance: float, what: str
) -> Tensor:
    """Decodes the rows in float64, which no setting of torch makes less precise, and compares them with `exact`."""
    codec, rows, head_dim = cache.codec, rows[:, :, : cache.end], exact.shape[-1]
    assert codec is not None
    share = _CACHE_ERROR[codec.name] + tolerance
    if not isinstance(codec, QuantizedCodec):
        require_close(rows[..., :head_dim], exact, share * exact.abs().amax(-1, keepdim=True), what)
        return rows[..., :head_dim].double()
    dim, end = padded(head_dim), codec.row_size(head_dim)
    code_bytes = dim * codec.code_bits // 8
    scales = rows[..., code_bytes:end].view(torch.bfloat16).double()
    held = (codec.from_codes(rows[..., :code_bytes].unflatten(-1, (scales.shape[-1], -1))) * scales[..., None]).flatten(
        -2
    )
    rotation = hadamard(dim, rows.device)[:head_dim].double()
    if wide is not None:
        index, halves = wide.long()[None, :, None].expand(*exact.shape[:-1], -1), rows[..., end:].view(torch.float16)
        expected = exact.gather(-1, index)
        require_close(
            halves, expected, (_CACHE_ERROR["fp16"] + tolerance) * expected.abs().amax(-1, keepdim=True), what
        )
        exact = exact.scatter(-1, index, 0)
    rotated = exact @ rotation
    require_close(held, rotated, share * rotated.abs().amax(-1, keepdim=True), what)
    decoded = held @ rotation.T
    return decoded if wide is None else decoded.scatter(-1, index, halves.double())
