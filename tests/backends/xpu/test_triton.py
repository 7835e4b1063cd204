"""The Triton kernels against the reference, in float32: in the interpreter, or compiled with --device."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from rounding import assert_rows_encode
from tiny import error
from torch import nn

from ipex_lowbit.backends.step import Segment, Step
from ipex_lowbit.backends.torch import attention, ops
from ipex_lowbit.backends.torch.experts import choose
from ipex_lowbit.backends.xpu import activation, recurrent, residual
from ipex_lowbit.backends.xpu.attention import kernels_work, mix_heads
from ipex_lowbit.backends.xpu.device import kernels
from ipex_lowbit.backends.xpu.operands import Outputs, Update
from ipex_lowbit.backends.xpu.self_test.attention import compare_attention
from ipex_lowbit.backends.xpu.self_test.recurrent import compare_recurrent
from ipex_lowbit.backends.xpu.self_test.samples import Samples
from ipex_lowbit.backends.xpu.table import StepTable
from ipex_lowbit.formats import FORMATS, RotatedFormat
from ipex_lowbit.formats.rotated import rotate
from ipex_lowbit.spec import Attention, ClampedSwiGLU, GatedDeltaNet, Norm, Router, ShortConv
from ipex_lowbit.spec.probes import ACTIVATIONS
from ipex_lowbit.state import new_state
from ipex_lowbit.state.codecs import CODECS

pytestmark = pytest.mark.usefixtures("with_triton")


def assert_pairs(pairs, bound=1e-5):
    assert pairs and max(error(got.cpu(), expected.cpu()) for got, expected in pairs) < bound


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "w8a8"])
@pytest.mark.parametrize("cols", [1, 301])
def test_matmuls_and_lookup(name, cols, device):
    format, x = FORMATS[name], torch.randn(2, cols)
    packed = format.quantize(torch.randn(32, cols))
    weights, panels = format.dequantize(packed, cols), format.panels(packed, cols).to(device)
    if isinstance(format, RotatedFormat):  # The kernels give the weights as they are stored.
        weights = rotate(format.decode(panels.cpu()))[:, :cols]
    torch.testing.assert_close(kernels().dequantize(format, panels, cols, torch.float32).cpu(), weights)
    for multiply in (kernels().gemv, kernels().gemm):
        assert error(multiply(format, panels, x.to(device)).cpu(), x @ weights.T) < 1e-6
    ids = torch.tensor([31, 0, 17])
    torch.testing.assert_close(
        kernels().lookup(format, panels, ids.to(device), cols, torch.float32).cpu(), weights[ids]
    )


@pytest.mark.parametrize("chosen", [[4] * 36, [0, 3] * 17 + [1, 4], list(range(5)) * 2])
def test_experts_matmuls(chosen, device):
    format, experts, x = FORMATS["sym_int4"], torch.tensor(chosen), torch.randn(len(chosen) // 2, 40)
    packed = format.quantize(torch.randn(5 * 80, 40))
    expected = (format.dequantize(packed, 40).view(5, 80, 40)[experts] @ x.repeat_interleave(2, 0)[..., None])[..., 0]
    for multiply, rows in ((kernels().gemm, len(chosen)), (kernels().gemv, 4)):
        given = format.panels(packed, 40).to(device), x[: rows // 2].to(device), experts[:rows].int().to(device)
        assert error(multiply(format, *given, 5).cpu(), expected[:rows]) < 1e-6


@pytest.mark.parametrize(
    "options", [{}, {"scoring": "sigmoid", "renormalizes": False, "logit_scale": 0.5, "weight_scale": 2}]
)
def test_routing(options, device):
    logits, vectors = (
        torch.randn(4, 11),
        {"choice_bias": torch.randn(11), "expert_scales": torch.rand(11)} if options else {},
    )
    logits[3] = torch.nan
    chosen, weights = kernels().route(
        Router(None, 3, **options, **{name: each.to(device) for name, each in vectors.items()}),
        Outputs(logits.to(device)),
    )
    expected = choose(Router(None, 3, **options, **vectors), logits[:3])
    assert torch.equal(chosen[:3].cpu().long(), expected[0]) and error(weights[:3].cpu(), expected[1]) < 1e-6
    assert set(chosen[3].tolist()) <= set(range(11)) and weights[3].cpu().isnan().all()


@pytest.mark.parametrize("function", [*ACTIVATIONS, ClampedSwiGLU(1.5, 1.7)], ids=str)
def test_activations(function, device):
    x = torch.cat([torch.linspace(-9, 9, 590), torch.tensor([-300.0, 300, 0, 1e-4])])[None]
    given = [Outputs(each.to(device), torch.randn(594).to(device)) for each in (x, torch.randn(1, 594) * 2)]
    got, expected = (each(function, *given, None, None).cpu() for each in (kernels().activate, activation._in_torch))
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_residual_with_everything_around_it(dtype, device):
    new = Samples(device, dtype)
    norms = [Norm("layer", new(75), new(75), 0.1), Norm("rms", new(75), offset=1), Norm("rms", None)]
    update = Update(Outputs(new(2, 99)[:, 9:84], new(75)), norms[0], new(2), new(75), new(1), 0.7, norms[1], new(1))
    given = new(2, 75), update, norms[2], new(75, dtype=torch.float32)
    pairs = list(zip(kernels().add_and_normalize(*given), residual._in_torch(*given), strict=True))
    assert_pairs(pairs, 1e-6 if dtype == torch.float32 else 4e-3)


def attention_of(head_dim, outputs=(4, 2, 2), **options):
    qkv = tuple(nn.Linear(1, count * head_dim, device="meta") for count in outputs)
    return Attention(qkv, nn.Linear(4 * head_dim, 1, device="meta"), head_dim, 0.1, **{"causal": True} | options)


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize(
    ("head_dim", "rotary_dim", "past", "options", "masking"),
    [
        (64, 64, 270, {}, None),
        (72, 24, 5, {"softcap": 1.5}, "bool"),
        (96, 0, 40, {}, "additive"),
        (256, 256, 15, {"window": 4}, None),
    ],
)
def test_write_and_attend(name, head_dim, rotary_dim, past, options, masking, device):
    codec, tokens, window = CODECS[name], 2, options.get("window")
    outliers = torch.tensor([[3, 9], [20, 1]], dtype=torch.int32) if head_dim == 72 and codec.quantized else None
    state = new_state(codec, 2, head_dim, device, None if outliers is None else outliers.to(device), window)
    for count in [1] * past if window else [past]:
        state.reserve(count + tokens)
        state.write(*torch.randn(2, 2, count, head_dim).to(device))
        state.length += count
    assert not window or len(state.runs(past, past + tokens)) == 2  # The new tokens lie across the ring's end.
    states, angles = torch.randn(1, tokens, 8, head_dim), torch.randn(1, tokens, rotary_dim // 2).repeat(1, 1, 2)
    visible = torch.rand(1, tokens, past + tokens) < 0.8
    additive = torch.where(visible, torch.randn(visible.shape), torch.finfo(torch.float32).min)
    mask = {None: None, "bool": visible, "additive": additive}[masking]
    rotaries = ((angles.cos().to(device), angles.sin().to(device)),) if rotary_dim else ()
    table = StepTable(
        Step([Segment(tokens, (state,), rotaries, mask=None if mask is None else mask.to(device))]), device
    )
    op, projected = attention_of(head_dim, (8,), **options), [Outputs(states[0].flatten(1).to(device))]
    got = mix_heads(None, op, projected, table, 0, 0 if rotary_dim else None, None).values

    q, k, v = states.split([4, 2, 2], 2)
    q, k = (ops.rotate(each, angles.cos(), angles.sin()) if rotary_dim else each for each in (q, k))
    for rows, new, channels in zip(state.rows(past, past + tokens), (k, v), (outliers, None), strict=True):
        assert_rows_encode(codec, rows.cpu()[None], new.transpose(1, 2), channels)
    keys, values = (each.cpu().float()[None] for each in state.read(past - state.in_view, past + tokens))
    expected = attention.attend(op, q.transpose(1, 2), keys, values, None if mask is None else mask[None])
    assert error(got.cpu(), expected[0].transpose(0, 1).flatten(1)) < 1e-5


@pytest.mark.parametrize(
    ("outputs", "options"),
    [
        ((8, 2, 2), {"gated": True, "rope": "neighbours", "angles": "pair", "q_norm": "layer", "k_norm": "rms"}),
        ((4, 2), {"angles": "pair twice", "v_norm": "rms", "sinks": True, "window": 40, "causal": False}),
        ((4,), {"borrowed_heads": 2, "shared_as": "lent"}),
        ((4, 2, 2), {"source": "cross", "causal": False}),
    ],
)
def test_a_ragged_batch_with_each_option(outputs, options, device):
    new = Samples(device, torch.float32)
    parts = {"layer": Norm("layer", new(32), new(32)), "rms": Norm("rms", new(32), offset=1)}
    op = attention_of(32, outputs, **{name: parts.get(value, value) for name, value in options.items()})
    op, kind = replace(op, sinks=new(4) if op.sinks else None), None if op.is_cross else 0
    state = new_state(CODECS["fp32"], 2, 32, device, None, None)
    like = StepTable(Step([Segment(1, (state,), ((new(1, 12), new(1, 12)),))]), device)

    def attend(op, projected, table, scales):
        return mix_heads(None, op, projected, table, 0, kind, scales).values

    assert_pairs(compare_attention(attend, op, like, 0, kind, True, new))


@pytest.mark.parametrize(("kv_heads", "codec", "masks"), [(2, "bf16", True), (14, "fp8_e4m3", False)])
def test_the_self_test_passes_on_many_heads(kv_heads, codec, masks, device, untested_paths):
    """Among them some query would see no key, or some key would round otherwise after a norm across the heads."""
    new, linear = Samples(device, torch.bfloat16), partial(nn.Linear, bias=False, device="meta")
    norms = {"q_norm": Norm("rms", new(14 * 64)), "k_norm": Norm("rms", new(kv_heads * 64)), "qk_norm_scope": "width"}
    op = Attention(
        (linear(1, (14 + 2 * kv_heads) * 64),), linear(14 * 64, 1), 64, 0.125, True, **({} if masks else norms)
    )
    state, mask = new_state(CODECS[codec], kv_heads, 64, device, None, None), new(1, 1, 1) > 0
    like = StepTable(Step([Segment(1, (state,), ((new(1, 64), new(1, 64)),), mask=mask if masks else None)]), device)
    assert kernels_work(None, op, like, 0, 0, torch.bfloat16, False)


@pytest.mark.parametrize("grouped", [False, True, None])
def test_recurrent_ops(grouped, device):
    new, linear = Samples(device, torch.float32), partial(nn.Linear, device="meta")
    if grouped is None:
        op = ShortConv((linear(1, 900),), nn.Conv1d(300, 300, 3, groups=300), linear(300, 1), 0)
    else:
        parts = (linear(1, 192),), nn.Conv1d(104, 104, 4, groups=104, bias=False), linear(80, 1), 0
        op = GatedDeltaNet(*parts, 2, 6, 20, new(4), new(4), Norm("rms", new(20)), grouped)
    assert_pairs(compare_recurrent(recurrent.mix, op, new))
