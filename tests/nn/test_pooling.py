"""One query over many tokens gives what nn.MultiheadAttention gives, and any other call is its own."""

import copy

import pytest
import torch
from torch import nn

from ipex_lowbit.nn.pooling import set_pooling


def pair(**options):
    stock = nn.MultiheadAttention(24, 3, **{"batch_first": True} | options).eval().requires_grad_(False)
    for each in stock.parameters():
        each.normal_(std=0.3)
    set_pooling(ours := copy.deepcopy(stock), True)
    return ours, stock


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pooling(bias, padded, dtype, monkeypatch):
    ours, stock = (each.to(dtype) for each in pair(bias=bias))
    inputs = [torch.randn(2, count, 24).to(dtype) for count in (1, 9, 9)]
    padding = torch.arange(9) >= torch.tensor([[9], [4]]) if padded else None
    expected = stock.double()(*(each.double() for each in inputs), key_padding_mask=padding)
    monkeypatch.setattr(nn.functional, "multi_head_attention_forward", None)
    for got, wanted in zip(ours(*inputs, key_padding_mask=padding), expected, strict=True):
        assert (got.dtype, got.shape) == (dtype, wanted.shape)
        assert (got - wanted).abs().max() < max(2e-6, torch.finfo(dtype).eps) * wanted.abs().max()


@pytest.mark.parametrize(
    ("module", "queries", "call"),
    [
        ({}, 2, {}),
        ({}, 1, {"need_weights": False}),
        ({}, 1, {"attn_mask": torch.arange(9.0)[None]}),
        ({}, 1, {"key_padding_mask": torch.arange(18.0).view(2, 9)}),
        ({"add_bias_kv": True}, 1, {}),
        ({"add_zero_attn": True}, 1, {}),
        ({"batch_first": False}, 9, {}),
    ],
)
def test_other_calls(module, queries, call):
    query, tokens = torch.randn(2, queries, 24), torch.randn(2, 9, 24)
    assert torch.equal(*(each(query, tokens, tokens, **call)[0] for each in pair(**module)))


def test_it_comes_off_again():
    set_pooling(ours := pair()[0], False)
    assert "forward" not in vars(ours)
