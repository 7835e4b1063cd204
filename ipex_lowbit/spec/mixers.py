"""The ops through which a token sees other tokens.

Like every op, each has the `width` of its input and output, its linears by `roles`, and `linear_groups`: the linears
that read one input each, of which the first group reads the op's own.
"""

from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from .collectives import SplitNorms
from .norm import Norm
from .projections import features


@dataclass(frozen=True, eq=False)
class Attention:
    """A layer that takes `position_embeddings` gets RoPE on the first channels of each head."""

    # Three linears, or one whose outputs are Q, K and V in a row. With two, the values are the keys before their norm.
    qkv: tuple[nn.Module, ...]
    out: nn.Module
    head_dim: int
    scale: float
    causal: bool
    layer_idx: int | None = None  # Its place in the KV cache.
    window: int | None = None  # A token sees the keys that are less than this far from its own.
    softcap: float | None = None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    qk_norm_scope: Literal["head", "width"] = "head"
    source: Literal["self", "cross"] = "self"
    keys_are_polled: bool = False  # The model asks the cache for `keys` at every step, only to see if there are any.
    rope: Literal["halves", "neighbours"] | None = "halves"  # Which channels turn together.
    # The cos and sin have one entry for each channel, or one for each pair, or one for each pair in their first half.
    angles: Literal["channel", "pair", "pair twice"] = "channel"
    v_norm: Norm | None = None
    gated: bool = False  # Each head of Q is followed by as many numbers, whose sigmoids multiply the head's output.
    sinks: Tensor | None = None  # For each head, the score of one more key whose value is zero.
    shared_as: str | None = None  # The name under which it lends its keys and values to later layers, or borrows them.
    borrowed_heads: int = 0  # If it borrows, `qkv` has only Q, and this is the number of KV heads.
    split_norms: SplitNorms | None = None  # q_norm and k_norm also span the heads that other ranks hold.

    @property
    def width(self) -> int:
        return features(self.out)[0]

    @property
    def heads(self) -> int:
        return features(self.out)[1] // self.head_dim

    @property
    def kv_heads(self) -> int:
        rows = features(self.qkv[-1])[0] // self.head_dim
        return self.borrowed_heads or (rows if len(self.qkv) > 1 else (rows - self.heads * (1 + self.gated)) // 2)

    @property
    def is_cross(self) -> bool:
        return self.source == "cross"

    @property
    def roles(self) -> dict[str, tuple[nn.Module, ...]]:
        return {"qkv": self.qkv, "out": (self.out,)}

    @property
    def linear_groups(self) -> list[tuple[nn.Module, ...]]:
        return [self.qkv[:1], self.qkv[1:], (self.out,)] if self.is_cross else [self.qkv, (self.out,)]


@dataclass(frozen=True, eq=False)
class Recurrent:
    """An op whose memory of a sequence has a fixed size. It reads a token that is padding as zeros."""

    inputs: tuple[nn.Module, ...]
    conv: Any  # A Conv1d with one group for each channel, which is run causally.
    out: nn.Module
    layer_idx: int | None

    @property
    def width(self) -> int:
        return features(self.out)[0]

    @property
    def channels(self) -> int:
        return self.conv.weight.shape[0]

    @property
    def taps(self) -> int:
        return self.conv.weight.shape[-1]

    @property
    def matrix_shape(self) -> tuple[int, int, int]:
        """What it remembers besides the convolution's last inputs."""
        return 0, 0, 0

    @property
    def roles(self) -> dict[str, tuple[nn.Module, ...]]:
        return {"qkv": self.inputs, "out": (self.out,)}

    @property
    def linear_groups(self) -> list[tuple[nn.Module, ...]]:
        return [self.inputs, (self.out,)]


@dataclass(frozen=True, eq=False)
class ShortConv(Recurrent):
    """out(c * conv(b * x)), where the outputs of its one input are b, c and x in a row."""


@dataclass(frozen=True, eq=False)
class GatedDeltaNet(Recurrent):
    """out(norm(delta rule(silu(conv(q, k, v)), b, a)) * silu(z)), where q and k are scaled to unit length.

    The outputs of `inputs` are q, k, v, z, b and a in a row. If `grouped`, they are q, k, v and z for each key head in
    turn, and then b and a likewise.
    """

    key_heads: int
    key_dim: int
    value_dim: int
    a_log: Tensor  # A head's matrix decays by exp(-exp(a_log) * softplus(a + dt_bias)) with each token.
    dt_bias: Tensor
    norm: Norm
    grouped: bool = False

    @property
    def value_heads(self) -> int:
        return features(self.out)[1] // self.value_dim

    @property
    def matrix_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_dim, self.value_dim
