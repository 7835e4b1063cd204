"""The Triton kernels against the reference: in the interpreter, or compiled with --device."""

import pytest
import torch
from rounding import assert_rows_encode
from tiny import error
from torch import nn

from ipex_lowbit.backends.torch import attention, ops
from ipex_lowbit.backends.xpu.device import kernels
from ipex_lowbit.formats import FORMATS
from ipex_lowbit.kv import KVLayer
from ipex_lowbit.models import Attention
from ipex_lowbit.state.codecs import CODECS

pytestmark = pytest.mark.usefixtures("with_triton")


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "w8a8"])
@pytest.mark.parametrize("cols", [1, 300])
def test_gemv_dequantize_and_lookup(name, cols, device):
    format, x = FORMATS[name], torch.randn(2, cols)
    packed = format.quantize(torch.randn(32, cols))
    weights, panels = format.dequantize(packed, cols), format.panels(packed, cols).to(device)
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
        (256, 256, 9, {"window": 4}, None),
    ],
)
def test_write_and_attend(name, head_dim, rotary_dim, past, options, masking, device):
    codec, tokens, cache = CODECS[name], 2, KVLayer(CODECS[name])
    wide = torch.tensor([[3, 9], [20, 1]], dtype=torch.int32) if head_dim == 72 else None
    cache.prepare((2, 2, head_dim, device), torch.float32, lambda: wide)
    cache.append(*torch.randn(2, 2, 2, past, head_dim).to(device))
    cache.reserve(tokens)
    states, angles = torch.randn(2, tokens, 8, head_dim), torch.randn(1, tokens, rotary_dim // 2).repeat(1, 1, 2)
    rotary = (angles.cos().to(device), angles.sin().to(device)) if rotary_dim else None
    turned = kernels().rotate_and_write(*states.to(device).split([4, 2, 2], 2), rotary, cache)
    q, k, v = states.split([4, 2, 2], 2)
    q, k = (ops.rotate(each, angles.cos(), angles.sin()) if rotary_dim else each for each in (q, k))
    assert error(turned.cpu(), q) < 1e-6
    for rows, new, channels in ((cache.key_rows, k, wide if codec.quantized else None), (cache.value_rows, v, None)):
        assert_rows_encode(codec, rows.cpu()[:, :, past : past + tokens], new.transpose(1, 2), channels)

    visible = torch.rand(2, 1, tokens, past + tokens) < 0.8
    mask = {
        None: None,
        "bool": visible,
        "additive": torch.where(visible, torch.randn(visible.shape), torch.finfo(torch.float32).min),
    }[masking]
    spec = Attention((), nn.Identity(), head_dim, 0.1, causal=True, **options)
    expected = attention.attend(
        spec, q.transpose(1, 2), *(each.cpu() for each in cache.read(0, past + tokens)), mask, True
    )
    got = kernels().attend(spec, turned, cache, tokens, None if mask is None else mask.to(device), True)
    assert error(got.cpu(), expected.transpose(1, 2)) < 1e-5
