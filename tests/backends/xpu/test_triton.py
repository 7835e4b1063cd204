"""The Triton kernels against the reference: in the interpreter, or compiled with --device."""

import pytest
import torch
from rounding import assert_rows_encode
from tiny import error
from torch import nn

from ipex_lowbit.backends.torch import attention, ops
from ipex_lowbit.backends.xpu.device import kernels
from ipex_lowbit.formats import FORMATS, RotatedFormat
from ipex_lowbit.formats.rotated import rotate
from ipex_lowbit.models import Attention
from ipex_lowbit.state import new_state
from ipex_lowbit.state.codecs import CODECS

pytestmark = pytest.mark.usefixtures("with_triton")


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "w8a8"])
@pytest.mark.parametrize("cols", [1, 300])
def test_gemv_dequantize_and_lookup(name, cols, device):
    format, x = FORMATS[name], torch.randn(2, cols)
    packed = format.quantize(torch.randn(32, cols))
    weights, panels = format.dequantize(packed, cols), format.panels(packed, cols).to(device)
    if isinstance(format, RotatedFormat):  # The kernels give the weights as they are stored.
        weights = rotate(format.decode(panels.cpu()))[:, :cols]
    torch.testing.assert_close(kernels().dequantize(format, panels, cols, torch.float32).cpu(), weights)
    assert error(kernels().gemv(format, panels, x.to(device)).cpu(), x @ weights.T) < 1e-6
    ids = torch.tensor([31, 0, 17])
    torch.testing.assert_close(
        kernels().lookup(format, panels, ids.to(device), cols, torch.float32).cpu(), weights[ids]
    )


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
    rotary = (angles.cos().to(device), angles.sin().to(device)) if rotary_dim else None
    turned = kernels().rotate_and_write(*states.to(device).split([4, 2, 2], 2), rotary, state)
    q, k, v = states.split([4, 2, 2], 2)
    q, k = (ops.rotate(each, angles.cos(), angles.sin()) if rotary_dim else each for each in (q, k))
    assert error(turned.cpu(), q) < 1e-6
    for rows, new, channels in zip(state.rows(past, past + tokens), (k, v), (outliers, None), strict=True):
        assert_rows_encode(codec, rows.cpu()[None], new.transpose(1, 2), channels)

    visible = torch.rand(1, 1, tokens, past + tokens) < 0.8
    mask = {
        None: None,
        "bool": visible,
        "additive": torch.where(visible, torch.randn(visible.shape), torch.finfo(torch.float32).min),
    }[masking]
    op = Attention((), nn.Identity(), head_dim, 0.1, causal=True, **options)
    keys, values = (each.cpu().float()[None] for each in state.read(past - state.in_view, past + tokens))
    expected = attention.attend(op, q.transpose(1, 2), keys, values, mask)
    got = kernels().attend(op, turned, state, tokens, None if mask is None else mask.to(device))
    assert error(got.cpu(), expected.transpose(1, 2)) < 1e-5
