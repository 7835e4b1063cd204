"""Builds a case's layer and its inputs from random numbers."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....formats import FORMATS, PANEL, RotatedFormat
from ....spec import (
    MLP,
    Attention,
    ClampedSwiGLU,
    Experts,
    GatedDeltaNet,
    Layer,
    Norm,
    Router,
    ShortConv,
    SplitNorms,
    Sublayer,
)
from ....spec.probes import ACTIVATIONS
from .cases import Case
from .samples import Samples

_SOURCE_WIDTH, _SOURCE_TOKENS = 18, 19
_EXPERTS, _TAPS, _RANKS, _VALUE_DIM = 5, 3, (18, 3), 72


class _Linear(nn.Linear):
    """Stands in for a packed linear."""

    def packed(self) -> Tensor:
        return self.weight


# Stands in for PEFT's linear, which is known by its name.
_Adapted = type("Linear", (SimpleNamespace,), {"__module__": "peft.tuners.lora.layer"})


class _TwinRanks:
    """Stands in for two ranks that hold the same shard."""

    def sum(self, tensor: Tensor) -> None:
        tensor.mul_(2)


def _as_shard(sublayer: Sublayer[Any]) -> Sublayer[Any]:
    op, ranks = sublayer.op, _TwinRanks()
    if isinstance(op, Attention) and op.qk_norm_scope == "width":
        op = replace(op, split_norms=SplitNorms(ranks, 2 * op.heads * op.head_dim, 2 * op.kv_heads * op.head_dim))
    return replace(sublayer, op=op, summed_over=ranks)


def _adapted(linear: Any, samples: Samples) -> Any:
    def matrix(rows: int, cols: int) -> Any:
        return SimpleNamespace(out_features=rows, in_features=cols, weight=samples.weights(rows, cols))

    a = {rank: matrix(rank, linear.in_features) for rank in _RANKS}
    b = {rank: matrix(linear.out_features, rank) for rank in _RANKS}
    values = linear.values + sum(b[rank].weight.double() @ a[rank].weight.double() / rank**0.5 for rank in _RANKS)
    state = {"merged": False, "disable_adapters": False, "active_adapters": _RANKS, "lora_variant": {}}
    scaling = {rank: rank**-0.5 for rank in _RANKS}
    return _Adapted(base_layer=linear, lora_A=a, lora_B=b, scaling=scaling, values=values, bias=linear.bias, **state)


def linears_of(case: Case, samples: Samples, *shapes: tuple[int, int]) -> list[nn.Module]:
    """Makes linears that register no parameters, which `init_empty_weights` on any thread would move to "meta".

    A packed case's matrices all have one shape, and share their codes to save time.
    """
    format = FORMATS[case.format] if case.format else None
    matrix = samples.matrix(format, *shapes[0]) if format else None
    made: list[nn.Module] = []
    for rows, cols in shapes:
        linear: Any = object.__new__(_Linear if matrix else nn.Linear)
        weight = matrix.packed if matrix else samples.weights(rows, cols).to(case.dtype)
        vars(linear).update(out_features=rows, in_features=cols, format=format, weight=weight)
        vars(linear).update(
            bias=samples.uniform(-0.5, 0.5, rows), values=matrix.multiplied if matrix else weight.double()
        )
        vars(linear)["scales"] = {}
        if case.format == "w8a8":
            linear.scales.update(input_scale=samples.uniform(1, 1, cols), static_scale=samples.uniform(0, 0, 1))
        elif isinstance(format, RotatedFormat):
            linear.scales["input_scale"] = samples.uniform(0.7, 1.4, cols)
            vars(linear)["values"] = linear.values * linear.scales["input_scale"]
        elif case.ordered:
            linear.scales["input_order"] = samples.uniform(0, 1, cols).argsort().int()
            vars(linear)["values"] = linear.values[:, linear.scales["input_order"].argsort()]
        made.append(_adapted(linear, samples) if case.adapters else linear)
    return made


class _Builder:
    def __init__(self, case: Case, samples: Samples) -> None:
        self.case, self.samples = case, samples

    def vector(self, low: float, high: float, size: int) -> Tensor:
        return self.samples.uniform(low, high, size).to(self.case.dtype)

    def norm(self, size: int, offset: int = 0) -> Norm:
        bias = self.vector(-0.5, 0.5, size) if self.case.norm == "layer" else None
        return Norm(self.case.norm, self.vector(0.5 - offset, 1.5 - offset, size), bias, 0.1, offset)

    def linears(self, *shapes: tuple[int, int]) -> list[nn.Module]:
        return linears_of(self.case, self.samples, *shapes)

    def sublayer(self, op: Any, shares_input: bool = False) -> Sublayer[Any]:
        case, width = self.case, self.case.width
        if case.sum_norms:
            return Sublayer(None, op, sum_norm=self.norm(width))
        if case.post_norms or case.joins:
            scale = None if case.joins else self.vector(0.5, 1.5, width)
            return Sublayer(self.norm(width), op, self.norm(width, offset=1), scale, shares_input=shares_input)
        gate = self.vector(0.5, 1, 1) if case.cross else None
        return Sublayer(self.norm(width), op, gate=gate, shares_input=shares_input)

    def attention_and_mlp(self) -> tuple[Attention, MLP]:
        case = self.case
        q_width, kv_width, packed = case.heads * case.head_dim, case.kv_heads * case.head_dim, case.gate == "packed"
        kv_shapes = [(kv_width, _SOURCE_WIDTH if case.cross else case.width)] * (2 - case.borrows)
        q_shape = ((1 + case.head_extras) * q_width, case.width)
        qkv_shapes = [(q_width + 2 * kv_width, case.width)] if packed else [q_shape, *kv_shapes]
        square = (case.width, case.width)
        mlp_shapes = [((1 + packed) * case.width, case.width), square, square]
        *qkv, out, up, down, gate = self.linears(*qkv_shapes, (case.width, q_width), *mlp_shapes)
        norm_sizes = (q_width, kv_width) if case.qk_norm == "width" else (case.head_dim, case.head_dim)
        q_norm, k_norm = map(self.norm, norm_sizes) if case.qk_norm else (None, None)
        attention = Attention(
            tuple(qkv),
            out,
            case.head_dim,
            case.head_dim**-0.5,
            causal=case.cache is not None and not case.cross,
            window=case.window,
            softcap=case.softcap,
            q_norm=q_norm,
            k_norm=k_norm,
            qk_norm_scope=case.qk_norm or "head",
            source="cross" if case.cross else "self",
            rope=case.rope,
            angles=case.angles,
            v_norm=self.norm(case.head_dim) if case.head_extras else None,
            gated=case.head_extras,
            sinks=self.vector(-1, 2, case.heads) if case.head_extras else None,
        )
        return attention, MLP(up, down, ACTIVATIONS[case.activation], gate if case.gate == "own" else None, packed)

    def convolution(self, channels: int) -> Any:
        return SimpleNamespace(
            weight=self.samples.uniform(-1, 1, channels, 1, _TAPS), bias=self.vector(-1, 1, channels)
        )

    def recurrent(self) -> GatedDeltaNet | ShortConv:
        case, width, heads = self.case, self.case.width, self.case.heads
        if case.mixer == "short convolution":
            given, out = self.linears((3 * width, width), (width, width))
            return ShortConv((given,), self.convolution(width), out, None)
        values = heads * _VALUE_DIM
        channels = 2 * case.kv_heads * case.head_dim + values
        *inputs, out = self.linears((channels + values, width), (2 * heads, width), (width, values))
        sizes, rates = (
            (case.kv_heads, case.head_dim, _VALUE_DIM),
            (self.vector(-2, 0, heads), self.vector(-1, 1, heads)),
        )
        norm, grouped = replace(self.norm(_VALUE_DIM), eps=1e-3), case.mixer != "delta net"
        return GatedDeltaNet(tuple(inputs), self.convolution(channels), out, None, *sizes, *rates, norm, grouped)

    def stack(self, rows: int, cols: int, inputs: int = 1) -> Tensor:
        """The experts' values. If they are packed, the tensor also has the `matrix` that the core reads."""
        if self.case.experts_format is None:
            return self.samples.weights(_EXPERTS * rows, cols).view(_EXPERTS, rows, cols)
        format = FORMATS[self.case.experts_format]
        matrix = self.samples.matrix(format, _EXPERTS * (rows + -rows % PANEL), cols)
        values = matrix.multiplied.view(_EXPERTS, -1, cols)[:, :rows]
        scales = {}
        if format.scales_inputs:
            scales["input_scale"] = self.samples.uniform(0.7, 1.4, inputs, cols).squeeze(0)
            values = values * scales["input_scale"].view(-1, 1, cols)
        vars(values)["matrix"] = SimpleNamespace(format=format, packed=lambda: matrix.packed, scales=scales)
        return values

    def experts(self) -> Experts:
        kind, width = self.case.experts, self.case.width
        router = Router(self.linears((_EXPERTS, width))[0], 2)
        if kind == "sigmoid":
            bias, scales = self.vector(-0.3, 0.3, _EXPERTS), self.vector(0.5, 1.5, _EXPERTS)
            router = Router(router.linear, 3, False, "sigmoid", self.norm(width), 1.5, bias, 0.7, scales)
        op = Experts(router, self.stack(2 * width, width), self.stack(width, width, _EXPERTS), ACTIVATIONS["silu"])
        if kind == "transposed":
            return replace(op, up=op.up.mT.contiguous(), down=op.down.mT.contiguous(), transposed=True)
        if kind != "clamped":
            return op
        up_bias, down_bias = (self.samples.uniform(-0.5, 0.5, _EXPERTS, each) for each in (2 * width, width))
        return replace(op, activation=ClampedSwiGLU(1, 1.7), gate="interleaved", up_bias=up_bias, down_bias=down_bias)

    def layer(self) -> Layer:
        case, (attention, mlp) = self.case, self.attention_and_mlp()
        mixers: list[Any] = [attention if case.mixer == "attention" else self.recurrent()]
        if case.borrows:
            mixers.append(replace(attention, qkv=attention.qkv[:1], borrowed_heads=case.kv_heads))
        last = [self.sublayer(self.experts() if case.experts else mlp, case.parallel or case.joins)]
        if case.joins:
            gated = replace(mlp, output_gate=self.linears((1, case.width))[0])
            last = [
                replace(self.sublayer(gated), joins_next=True),
                replace(last[0], joint_norm=self.norm(case.width), multiplier=0.6),
                Sublayer(None, replace(mlp, gate=None, takes_layer_input=True), sum_scale=self.vector(1.2, 1.5, 1)),
            ]
        return Layer([*map(self.sublayer, mixers), *last])


def layer_of(case: Case, samples: Samples) -> Layer:
    layer = _Builder(case, samples).layer()
    return Layer(list(map(_as_shard, layer.sublayers))) if case.shards else layer


class Inputs(NamedTuple):
    """All of a case's tokens. The first axis of each tensor counts the sequences."""

    x: Tensor
    rotary: tuple[Tensor, Tensor] | None = None
    mask: Tensor | None = None
    visible: Tensor | None = None
    source: Tensor | None = None
    mlp_row_scale: Tensor | None = None
    layer_inputs: Tensor | None = None


def inputs_of(case: Case, samples: Samples) -> Inputs:
    batch, tokens = case.batch, sum(case.calls)
    keys = _SOURCE_TOKENS if case.cross else tokens
    rotary = mask = visible = source = row_scale = None
    if case.rotary_dim:
        angles = samples.uniform(-3, 3, batch, tokens, case.rotary_dim)
        rotary = (angles.cos().to(case.dtype), angles.sin().to(case.dtype))
    if case.mask:
        mask = samples.uniform(0, 1, batch, case.heads, tokens, keys) < 0.7
        mask[..., 0] = True
        mask = mask if case.cross else mask.tril()
        if case.mask == "additive":
            mask = samples.uniform(-2, 2, *mask.shape).to(case.dtype).masked_fill(~mask, torch.finfo(case.dtype).min)
    if case.padding:
        visible = samples.uniform(0, 1, batch, tokens) < 0.7
        visible[:, 0] = visible[:, -2:] = True
        visible[0, 1] = False
    if case.cross:
        source, row_scale = (
            samples.uniform(-2, 2, batch, keys, _SOURCE_WIDTH),
            samples.uniform(0, 1, batch, tokens),
        )
    x = samples.uniform(-1, 2, batch, tokens, case.width).to(case.dtype)
    return Inputs(x, rotary, mask, visible, source, row_scale, x.flip(-1) if case.joins else None)
