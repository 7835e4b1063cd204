"""Tests the sublayers: each case goes through a few steps, as a prompt and then as decoding would."""

import torch
from torch import Tensor

from ....spec import Layer, Stack
from ....state import KVState, RecurrentState, new_state
from ....state.codecs import CODECS, QuantizedCodec, hadamard, padded
from ...step import Segment, Step
from ..functions import Core
from ..runner import NativeRunner
from . import reference
from .cases import CASES, Case
from .parts import Inputs, inputs_of, layer_of
from .samples import UNROUNDED, Samples, require_close, require_done

_FEW_TOKENS = 16
# Against the largest result: the error of float32 arithmetic, and of activations that are rounded to int8.
FLOAT_ERROR, _INT8_ERROR = 2e-5, 4e-2
# The most that rounding can move a cached number, against the largest of its row.
_CACHE_ERROR = {"fp32": 0, "fp16": 2**-11, "bf16": 2**-8, "sym_int8": 1 / 250, "fp8_e4m3": 1 / 27, "sym_int4": 1 / 7.9}


def check(core: Core, samples: Samples) -> None:
    for case in CASES:
        _check_case(core, case, samples)


def run_step(runner: NativeRunner, step: Step, what: str) -> Tensor:
    struct, result = runner.describe(step)
    result.fill_(torch.nan)  # An element that the kernel leaves out cannot pass.
    require_done(runner.run(struct, 1), what)
    return result


def _check_case(core: Core, case: Case, samples: Samples) -> None:
    layer, inputs, states = layer_of(case, samples), inputs_of(case, samples), empty_states(case, samples)
    runner, memories = NativeRunner(Stack([layer]), core), empty_memories(case, layer)
    tolerance = FLOAT_ERROR if (case.format or case.experts_format) in (None, *UNROUNDED) else _INT8_ERROR
    outputs, first, written = [], 0, list[list[list[Tensor]]]([] for _ in states)
    for tokens in case.calls:
        part, kind = slice(first, first := first + tokens), "few" if tokens <= _FEW_TOKENS else "many"
        what = f"the layer with {case.name}, in {kind}-token attention,"
        step = step_of(inputs, part, states, memories)
        outputs.append((run_step(runner, step, what).view(case.batch, tokens, -1), part, what))
        for state, segment, rows in zip(states, step.segments, written, strict=False):
            end = state.length + (segment.source_tokens if case.cross else tokens)
            new_rows = state.rows(state.length, end)
            rows.append([each.clone() for each in new_rows] if case.window else new_rows)
            state.length = end
        for memory in memories:
            memory.length += tokens

    def stored(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Attention is judged on the rows that the kernel wrote, so that their rounding blurs nothing else."""
        if not states:
            return keys, values
        what = f"what the layer with {case.name} caches"
        key_rows, value_rows = (
            torch.stack([torch.cat([step[which] for step in rows], 1) for rows in written]) for which in (0, 1)
        )
        return (
            _checked_rows(states[0], key_rows, states[0].outliers, keys, tolerance, what),
            _checked_rows(states[0], value_rows, None, values, tolerance, what),
        )

    expected = reference.forward(layer, inputs, stored)
    bound = tolerance * expected.abs().amax(-1, keepdim=True) + torch.finfo(case.dtype).eps * expected.abs()
    for y, part, what in outputs:
        require_close(y, expected[:, part], bound[:, part], what)


def empty_states(case: Case, samples: Samples) -> list[KVState]:
    if case.cache is None:
        return []
    outliers = None
    if case.outliers:
        outliers = samples.uniform(0, 1, case.kv_heads, case.head_dim).argsort()[:, : case.outliers].int()
    layout = (CODECS[case.cache], case.kv_heads, case.head_dim, torch.device("cpu"), outliers, case.window)
    return [new_state(*layout) for _ in range(case.batch)]


def empty_memories(case: Case, layer: Layer) -> list[RecurrentState]:
    return [RecurrentState(op, torch.device("cpu")) for op in layer.recurrents for _ in range(case.batch)]


def step_of(inputs: Inputs, part: slice, states: list[KVState], memories: list[RecurrentState]) -> Step:
    """The step for some of the tokens. Cross attention's source comes with the first of them."""
    x, rotary, mask, visible, source, row_scale, layer_inputs = inputs
    new_source = None if source is None or part.start else source
    segments = []
    for row in range(len(x)):
        segment = Segment(part.stop - part.start, rotary_row=part.start)
        segment.source_tokens = 0 if new_source is None else new_source.shape[1]
        if states:
            states[row].reserve(segment.tokens if source is None else segment.source_tokens)
            segment.states = (states[row],)
        if memories:
            memories[row].reserve(segment.tokens)
            segment.recurrent_states = (memories[row],)
        if rotary is not None:
            segment.rotaries = ((rotary[0][row], rotary[1][row]),)
        if visible is not None:
            segment.visible = visible[row, :-2]
        if mask is not None and source is None:
            segment.mask = mask[row, :, part, : part.stop]
        elif mask is not None:
            segment.cross_mask = mask[row, :, part]
        segments.append(segment)
    return Step(
        segments,
        x[:, part].flatten(0, 1),
        source=None if new_source is None else new_source.flatten(0, 1),
        mlp_row_scale=None if row_scale is None else row_scale[:, part].flatten(),
        layer_inputs=None if layer_inputs is None else layer_inputs[:, part].flatten(0, 1),
    )


def _checked_rows(
    state: KVState, rows: Tensor, outliers: Tensor | None, exact: Tensor, tolerance: float, what: str
) -> Tensor:
    """Decodes the rows in float64, which no setting of torch makes less precise, and compares them with `exact`."""
    codec, head_dim = state.codec, exact.shape[-1]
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
    if outliers is not None:
        index, halves = (
            outliers.long()[None, :, None].expand(*exact.shape[:-1], -1),
            rows[..., end:].view(torch.float16),
        )
        expected = exact.gather(-1, index)
        require_close(
            halves, expected, (_CACHE_ERROR["fp16"] + tolerance) * expected.abs().amax(-1, keepdim=True), what
        )
        exact = exact.scatter(-1, index, 0)
    rotated = exact @ rotation
    require_close(held, rotated, share * rotated.abs().amax(-1, keepdim=True), what)
    decoded = held @ rotation.T
    return decoded if outliers is None else decoded.scatter(-1, index, halves.double())
