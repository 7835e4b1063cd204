"""The layers that the self-test runs. Each differs from the first in little, so that a failure names its cause."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch

from ....formats import FORMATS
from ....spec.probes import ACTIVATIONS
from ....state.codecs import CODECS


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
    rope: Literal["halves", "neighbours"] = "halves"
    angles: Literal["channel", "pair", "pair twice"] = "channel"
    head_extras: bool = False  # A gate and a sink for each head, and a norm on V.
    borrows: bool = False  # A second attention borrows the keys of the first, whose values are its keys.
    mixer: Literal["attention", "delta net", "grouped delta net", "short convolution"] = "attention"
    experts: Literal["plain", "transposed", "clamped", "sigmoid"] | None = None
    experts_format: str | None = None
    joins: bool = False  # A gated MLP joins the experts, and an MLP that takes the layer's input follows.
    adapters: bool = False
    ordered: bool = False  # Each linear takes its inputs in an order of its own.
    shards: bool = False  # Each op is a shard, and another rank holds one just like it.


def _cache_cases(name: str) -> list[Case]:
    """Heads of 88 channels fill six vectors and three runs of the rotation. Each height of tile has a call."""
    plain = Case(f"the {name} cache", cache=name, heads=1, kv_heads=1, head_dim=88, calls=(17, 4, 3, 2, 1))
    outliers = (
        [Case(f"the {name} cache with outlier channels", cache=name, outliers=18)] if CODECS[name].quantized else []
    )
    return [plain, *outliers]


# What lies outside attention runs the same code for three tokens as for many. These have two strips of rows.
_short = partial(Case, calls=(3, 1), width=40)
_stateless = partial(Case, cache=None, width=40)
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
    _short("RoPE on neighbours", rotary_dim=36, head_dim=40, rope="neighbours", angles="pair twice"),
    _short("one angle for each pair", rotary_dim=18, head_dim=40, angles="pair"),
    Case("gates, sinks and a norm on V", head_extras=True),
    Case("borrowed keys", borrows=True, rotary_dim=20),
    _stateless("a window on both sides", window=5, calls=(21,)),
    _short("adapters", adapters=True, calls=(6, 1)),
    _short("adapters on packed weights", adapters=True, format="fp16", heads=2),
    _stateless("a delta net", mixer="delta net", calls=(5, 1), padding=True, batch=2),
    _stateless("a grouped delta net", mixer="grouped delta net", calls=(3,)),
    _stateless("a short convolution", mixer="short convolution", calls=(265, 1), gate=None),
    _short("experts", experts="plain", calls=(17, 1)),
    _short("transposed experts", experts="transposed"),
    _short("packed experts that clamp", experts="clamped", experts_format="fp16", width=100),
    _short("experts of four bits", experts="plain", experts_format="sym_int4"),
    _short("rotated experts", experts="plain", experts_format="rot4"),
    _short("inputs in another order", format="fp16", heads=2, ordered=True),
    _short("a sigmoid router and joined branches", experts="sigmoid", joins=True),
    _short("shards, and norms of Q and K across ranks", shards=True, qk_norm="width", batch=2),
    _short("shards of experts", shards=True, experts="plain", post_norms=True),
)
