"""Gathers the second moments of each matrix's inputs, in memory that is linear in their width."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...formats.rotated import RANK
from ...nn.experts import inner_activations
from ...nn.slots import Slot, slots_of
from .passes import observe, require_finite

_TRUST = 0.8  # Other text has other correlations, so only this share of those that were seen is relied on.
_PRIOR_TOKENS = 8  # An expert is taken to have seen this many tokens that are typical of its layer.


class Moments:
    """Sums each channel's squares, and its products with `RANK` probes: a constant, and the strongest directions."""

    def __init__(self) -> None:
        self.tokens = 0
        self.squares = self._products = self._gram = torch.zeros((), device="cpu")
        self._directions: Tensor | None = None

    def add(self, x: Tensor) -> None:
        x = x.detach().reshape(-1, x.shape[-1]).float()
        if not len(x):
            return
        squares = x.square().sum(0)
        if self._directions is None:
            self._directions = _strongest_directions(x, squares)
        probes = F.pad(x @ self._directions, (1, 0), value=1.0)
        self.tokens += len(x)
        self.squares = self.squares + squares.cpu()
        self._products = self._products + (probes.T @ x).cpu()
        self._gram = self._gram + probes.cpu().double().T @ probes.cpu().double()

    @property
    def mean_square(self) -> Tensor:
        return self.squares / self.tokens

    @property
    def correlated(self) -> Tensor:
        """Returns V, for which V'V is the part of the second moments that a regression on the probes explains."""
        sizes, axes = torch.linalg.eigh(self._gram)
        kept = sizes > 1e-6 * sizes[-1]
        trust = _TRUST * self.tokens / (self.tokens + 8 * RANK)  # A few tokens fit any probes by chance.
        whitening = axes[:, kept] * (trust / self.tokens / sizes[kept]).sqrt()
        return (whitening.T @ self._products.double()).float()


def _strongest_directions(x: Tensor, squares: Tensor) -> Tensor:
    """Finds them in one batch, by subspace iteration on channels of equal size."""
    generator = torch.Generator("cpu").manual_seed(0)
    gains = (squares + 0.01 * squares.mean() + 1e-30).rsqrt()[:, None] * len(x) ** 0.5
    found = torch.randn(x.shape[1], RANK - 1, generator=generator, dtype=torch.float32, device="cpu")
    for _ in range(2):
        found = torch.linalg.qr((gains * (x.T @ (x @ (gains * found.to(x.device))))).cpu()).Q
    return gains * found.to(x.device)


class ExpertMoments:
    """Sums the squares of each expert's own inputs. An expert sees too few tokens to show correlations."""

    def __init__(self, experts: int, cols: int) -> None:
        self.squares = torch.zeros(experts, cols, dtype=torch.float32, device="cpu")
        self._counts = torch.zeros(experts, 1, dtype=torch.float32, device="cpu")

    def add(self, x: Tensor, experts: Tensor) -> None:
        self.squares.index_add_(0, experts.cpu(), x.float().square().cpu())
        self._counts[:, 0] += experts.cpu().bincount(minlength=len(self._counts))

    @property
    def tokens(self) -> int:
        return int(self._counts.sum())

    @property
    def mean_square(self) -> Tensor:
        seen = self._counts[:, 0] > 0
        typical = (self.squares[seen] / self._counts[seen]).median()
        return (self.squares + _PRIOR_TOKENS * typical) / (self._counts + _PRIOR_TOKENS)

    @property
    def correlated(self) -> Tensor:
        return self.squares[:, None][:, :0]


def gather_moments(model: nn.Module, slots: Iterable[Slot], data: Any) -> dict[Slot, Moments | ExpertMoments]:
    """Returns the moments of the slots that the data reaches. Linears that read one tensor in turn share theirs."""
    wanted, found = dict.fromkeys(slots), dict[Slot, Any]()
    last: list[Any] = [None, None]  # These are the latest input and the moments that have it.

    def of_linear(slot: Slot, x: Tensor, real: Callable[[Tensor], Tensor]) -> None:
        moments = found.setdefault(slot, last[1] if x is last[0] else Moments())
        if x is not last[0] or moments is not last[1]:
            moments.add(real(x))
        last[:] = x, moments

    def of_module(module: nn.Module, args: tuple[Any, ...], real: Callable[[Tensor], Tensor]) -> None:
        first, *others = slots_of(module)
        if not others:
            return of_linear(first, args[0], real)
        x, down = real(args[0]), others[0]
        if first in wanted:
            found.setdefault(first, Moments()).add(x)
        if down in wanted and (inner := inner_activations(module, x, real(args[1]))):
            found.setdefault(down, ExpertMoments(len(down.weight), down.layout.cols)).add(inner.rows, inner.experts)

    observe(model, dict.fromkeys(slot.module for slot in wanted), data, of_module)
    require_finite(each.squares for each in found.values())
    return {slot: each for slot, each in found.items() if each.tokens}
