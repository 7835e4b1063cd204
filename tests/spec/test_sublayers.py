"""Layers that are not one attention and one MLP, on each back end."""

import copy

import pytest
import tiny
import torch
import torch.nn.functional as F
import transformers
from tiny import assert_fused, error
from torch import nn

from ipex_lowbit import explain, optimize_model
from ipex_lowbit.models import MLP, Attention, Layer, Norm, Sublayer, describes, registry

WIDTH, HEAD = 40, 10


class Mixer(nn.Module):
    def __init__(self, layer_idx, source_width=None):
        super().__init__()
        self.layer_idx, self.is_cross = layer_idx, source_width is not None
        self.q, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.k, self.v = (nn.Linear(source_width or WIDTH, WIDTH) for _ in range(2))

    def forward(self, x, source):
        pairs = ((self.q, x), (self.k, source), (self.v, source))
        heads = (linear(states).unflatten(-1, (-1, HEAD)).transpose(1, 2) for linear, states in pairs)
        return self.out(F.scaled_dot_product_attention(*heads, is_causal=not self.is_cross).transpose(1, 2).flatten(2))

    def op(self):
        source = "cross" if self.is_cross else "self"
        return Attention(
            (self.q, self.k, self.v), self.out, HEAD, HEAD**-0.5, not self.is_cross, self.layer_idx, source=source
        )


class Unusual(nn.Module):
    """Half an MLP, self attention beside a second MLP, cross attention with its norm after the sum, and a last MLP."""

    def __init__(self):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(5))
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 50), nn.GELU(), nn.Linear(50, WIDTH)) for _ in range(3)
        )
        self.own, self.cross = Mixer(0), Mixer(1, 24)

    def forward(self, hidden_states, cross_attention_states=None, cache=None):
        x = hidden_states + 0.5 * self.mlps[0](self.norms[0](hidden_states))
        normed = self.norms[1](x)
        x = x + self.own(normed, normed) + self.mlps[1](self.norms[2](x))
        x = self.norms[3](x + self.cross(x, cross_attention_states))
        return self.norms[4](x + self.mlps[2](x))


def describe_unusual(layer):
    norms, mlps = [Norm.of(each) for each in layer.norms], [MLP(up, down, act) for up, act, down in layer.mlps]
    return Layer(
        [
            Sublayer(norms[0], mlps[0], scale=torch.full_like(norms[0].weight, 0.5)),
            Sublayer(norms[1], layer.own.op()),
            Sublayer(norms[2], mlps[1], shares_input=True),
            Sublayer(None, layer.cross.op(), sum_norm=norms[3]),
            Sublayer(None, mlps[2], sum_norm=norms[4]),
        ]
    )


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))


def check_unusual(device, backend):
    describes(Unusual)(describe_unusual)
    stock, x, source = tiny.stir(Unusual()), tiny.pixels(2, 21, WIDTH), tiny.pixels(2, 7, 24)
    layer, expected = optimize_model(copy.deepcopy(stock), None).to(device), stock(x, source)
    x, source, cache = x.to(device), source.to(device), transformers.DynamicCache()
    assert error(layer(x, source).cpu(), expected) < 2e-5
    parts = [layer(x[:, :19], source, cache), layer(x[:, 19:20], None, cache), layer(x[:, 20:], None, cache)]
    assert error(torch.cat(parts, 1).cpu(), expected) < 2e-5
    assert [each.get_seq_length() for each in cache.layers] == [21, 7]
    assert_fused(layer, backend)


def test_five_sublayers(backend):
    check_unusual("cpu", backend)


def test_five_sublayers_on_a_device(device):
    check_unusual(device, "xpu" if device.type == "xpu" else "torch")


def test_a_layer_with_no_attention(backend):
    class Feedforward(Unusual):
        def forward(self, x):
            return self.norms[4](x + self.mlps[2](x))

    describes(Feedforward)(lambda layer: Layer(describe_unusual(layer).sublayers[-1:]))
    stock, x = tiny.stir(Feedforward()), tiny.pixels(3, 5, WIDTH)
    layer = optimize_model(copy.deepcopy(stock), None)
    assert error(layer(x), stock(x)) < 2e-5
    assert_fused(layer, backend)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda sublayers: Layer([]), "no sublayers"),
        (lambda sublayers: sublayers, "not a Layer or a Block"),
        (lambda sublayers: Layer([sublayers[0].op]), "other than a Sublayer"),
        (lambda sublayers: Layer(sublayers[2:]), "none before it"),
        (lambda sublayers: Layer([sublayers[1]] * 2), "same layer_idx"),
    ],
)
def test_a_malformed_description_says_what_is_wrong(change, reason):
    describes(Unusual)(lambda layer: change(describe_unusual(layer).sublayers))
    assert reason in explain(optimize_model(Unusual())).unfused[""]
