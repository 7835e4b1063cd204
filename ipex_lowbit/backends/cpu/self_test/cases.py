"""The layers that the self-test runs. Each differs from the first in little, so that a failure names its cause."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ....formats import FORMATS
from ....spec import MLP, Attention, Layer, Norm, Sublayer
from ....spec.probes import ACTIVATIONS
from ....state.codecs import CODECS
from .samples import Samples

_SOURCE_WIDTH, _SOURCE_TOKENS = 18, 19


@dataclass(frozen=True)
class Case:
    name: str
    calls: tuple[int, ...] = (17, 3, 1)  # The tokens of each call. Up to 16 take the few-token attention kernel.
    batch: int = 1
    width: int = 24
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 20
    dtype: torch.dtype = torch.float32
    format: str | None = None
    cache: str | None = "fp32"
    outliers: int = 0
    norm: Literal["rms", "layer"] = "rms"
    qk_norm: Literal["head", "width"] | None = None
    post_norms: bool = False
    sum_norms: bool = False
    activation: str = "silu"
    gate: Literal["own", "packed"] | None = "own"
    parallel: bool = False
    rotary_dim: int = 0
    mask: Literal["bool", "additive"] | None = None
    window: int | None = None
    padding: bool = False  # Some of the stored keys are hidden.
    softcap: float | None = None
    cross: bool = False


def _cache_cases(name: str) -> list[Case]:
    """Heads of 88 channels fill six vectors and three runs of the rotation. Each height of tile has a call."""
    plain = Case(f"the {name} cache", cache=name, heads=1, kv_heads=1, head_dim=88, calls=(17, 4, 3, 2, 1))
    outliers = (
        [Case(f"the {name} cache with outlier channels", cache=name, outliers=18)] if CODECS[name].quantized else []
    )
    return [plain, *outliers]


# What lies outside attention runs the same code for three tokens as for many. These have two strips of rows.
_short = partial(Case, calls=(3, 1), width=40)
CASES = (
    Case("RMS norms, silu and a gate of its own", batch=2),
    _short("layer norms", norm="layer"),
    _short("norms after the branches, and layer scales", post_norms=True),
    _short("norms after the sums", sum_norms=True),
    _short("norms on each head of Q and K", qk_norm="head"),
    _short("norms across the heads of Q and K", qk_norm="width"),
    _short("RoPE", rotary_dim=36, head_dim=40, batch=2),
    *(_short(f"the activation {name}", activation=name) for name in ACTIVATIONS if name != "silu"),
    _short("no gate", gate=None),
    _short("a packed gate and packed Q, K and V", gate="packed"),
    _short("parallel branches", parallel=True),
    Case("a bool mask", mask="bool", batch=2),
    Case("an additive mask", mask="additive", batch=2),
    Case("a sliding window in a ring", window=5, calls=(17, 7, 17, 3, 1)),
    Case("stored padding", padding=True, batch=2),
    Case("a softcap", softcap=1.5),
    Case("cross attention", cross=True, mask="bool", batch=2),
    Case("no cache and no causal mask", cache=None, calls=(21,)),
    Case("no cache and no causal mask", cache=None, calls=(3,)),
    Case("several tiles and splits of keys", calls=(257, 1), heads=1, kv_heads=1, head_dim=16, gate=None),
    *(Case(f"{each} states", dtype=each, rotary_dim=20, mask="additive") for each in (torch.float16, torch.bfloat16)),
    *(case for name in CODECS for case in _cache_cases(name)),
    *(_short(f"{name} weights", format=name, heads=2) for name in FORMATS),
    Case("an MLP that one token reads as streams", (1,), width=100, heads=5, kv_heads=5, format="sym_int4"),
)


class _Linear(nn.Linear):
    """Stands in for a packed linear."""

    def packed(self) -> Tensor:
        return self.weight


def linears_of(case: Case, samples: Samples, *shapes: tuple[int, int]) -> list[nn.Module]:
    """Makes linears that register no parameters, which `init_empty_weights` on any thread would move to "meta".

    A packed case's matrices all have one shape, and share their codes to save time.
    """
    format = FORMATS[case.format] if case.format else None
    matrix = samples.matrix(format, *shapes[0]) if format else None
    made: list[nn.Module] = []
    for rows, cols in shapes:
        linear = object.__new__(_Linear if matrix else nn.Linear)
        weight = matrix.packed if matrix else samples.weights(rows, cols).to(case.dtype)
        vars(linear).update(out_features=rows, in_features=cols, format=format, weight=weight)
        vars(linear).update(
            bias=samples.uniform(-0.5, 0.5, rows), values=matrix.multiplied if matrix else weight.double()
        )
        if case.format == "w8a8":
            vars(linear).update(input_scale=samples.uniform(1, 1, cols), static_scale=samples.uniform(0, 0, 1))
        made.append(linear)
    return made


def layer_of(case: Case, samples: Samples) -> Layer:
    def vector(low: float, high: float, size: int) -> Tensor:
        return samples.uniform(low, high, size).to(case.dtype)

    def norm(size: int, offset: int = 0) -> Norm:
        bias = vector(-0.5, 0.5, size) if case.norm == "layer" else None
        return Norm(case.norm, vector(0.5 - offset, 1.5 - offset, size), bias, 0.1, offset)

    def sublayer(op: Any, shares_input: bool = False) -> Sublayer[Any]:
        if case.sum_norms:
            return Sublayer(None, op, sum_norm=norm(case.width))
        if case.post_norms:
            return Sublayer(norm(case.width), op, norm(case.width, offset=1), scale=vector(0.5, 1.5, case.width))
        return Sublayer(norm(case.width), op, gate=vector(0.5, 1, 1) if case.cross else None, shares_input=shares_input)

    q_width, kv_width, packed = case.heads * case.head_dim, case.kv_heads * case.head_dim, case.gate == "packed"
    source_width = _SOURCE_WIDTH if case.cross else case.width
    qkv_shapes = (
        [(q_width + 2 * kv_width, case.width)] if packed else [(q_width, case.width), *[(kv_width, source_width)] * 2]
    )
    square = (case.width, case.width)
    mlp_shapes = [((1 + packed) * case.width, case.width), square, square]
    *qkv, out, up, down, gate = linears_of(case, samples, *qkv_shapes, (case.width, q_width), *mlp_shapes)
    norm_sizes = (q_width, kv_width) if case.qk_norm == "width" else (case.head_dim, case.head_dim)
    q_norm, k_norm = map(norm, norm_sizes) if case.qk_norm else (None, None)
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
    )
    mlp = MLP(up, down, ACTIVATIONS[case.activation], gate if case.gate == "own" else None, packed)
    return Layer([sublayer(attention), sublayer(mlp, case.parallel)])


class Inputs(NamedTuple):
    """All of a case's tokens. The first axis of each tensor counts the sequences."""

    x: Tensor
    rotary: tuple[Tensor, Tensor] | None
    mask: Tensor | None
    visible: Tensor | None
    source: Tensor | None
    mlp_row_scale: Tensor | None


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
    if case.cross:
        source, row_scale = (
            samples.uniform(-2, 2, batch, keys, _SOURCE_WIDTH),
            samples.uniform(0, 1, batch, tokens),
        )
    x = samples.uniform(-1, 2, batch, tokens, case.width).to(case.dtype)
    return Inputs(x, rotary, mask, visible, source, row_scale)
