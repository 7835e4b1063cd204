"""Chooses the next token of each row from its logits."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..backends import cpu, verification
from .history import TokenHistory

Processor = Callable[[Any, Tensor], Tensor]  # From the token ids so far and the scores, to new scores.
_HOST = torch.device("cpu")


def _is_host_float32(scores: Tensor) -> bool:
    return type(scores) is Tensor and scores.is_cpu and scores.dtype == torch.float32


@functools.cache
def _exponentials_come_from_uniforms() -> bool:
    """Whether this build of torch makes each exponential number from one uniform double, as -log(1 - u)."""
    one, other = (torch.Generator("cpu").manual_seed(0) for _ in range(2))
    exponentials = torch.empty(64, dtype=torch.float32, device="cpu").exponential_(generator=one)
    uniforms = torch.empty(64, dtype=torch.float64, device="cpu").uniform_(generator=other)
    return torch.allclose(exponentials, -(-uniforms).log1p().float()) and torch.equal(
        one.get_state(), other.get_state()
    )


def _at_least_the_best(row: np.ndarray, k: int) -> np.ndarray:
    """The k best tokens that are not banned, and a few more. Those that a division could round to a tie are among them.

    The row is folded into columns. The kth largest of the columns' maxima cannot exceed the row's kth largest.
    """
    width = min(8 * k + 256, len(row))
    whole = len(row) - len(row) % width
    maxima = np.sort(np.concatenate([row[:whole].reshape(-1, width).max(0), row[whole:]]))
    if not -np.inf < maxima[-1] < np.inf:
        raise RuntimeError("No token can be drawn: the scores hold a NaN or an infinity, or ban every token.")
    bound = float(maxima[-k])
    return np.flatnonzero(row > (bound - 1e-6 * abs(bound) - 1e-30 if bound > -1e38 else -np.inf))


def _softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max())
    return weights / weights.sum()


@dataclass
class Sampler:
    """Its fields apply in order. With the same random state it draws the tokens that `torch.multinomial` would."""

    bans: Sequence[tuple[range, list[int]]] = ()  # While the text has such a length, those tokens are banned.
    processors: Sequence[Processor] = ()
    # The next four go together, and run on the host. They sort only the k best tokens, and those that tie with the kth.
    temperature: float = 1
    top_k: int | None = None
    top_p: float = 1
    final_processors: Sequence[Processor] = ()
    draws: bool = False  # Otherwise the best token is taken.
    generator: torch.Generator | None = None

    def accepts(self, best: list[int], length: int) -> bool:
        """Whether it would choose the tokens with the largest logits, for a text of that length."""
        if self.draws or self.processors:
            return False
        return not any(length in lengths and token in banned for lengths, banned in self.bans for token in best)

    def scores(self, history: TokenHistory, logits: Tensor) -> Tensor:
        """Applies all that comes before the temperature. The logits may be changed in place."""
        for lengths, banned in self.bans:
            if history.length in lengths:
                (logits.numpy() if _is_host_float32(logits) else logits)[:, banned] = -np.inf
        if self.processors:
            ids = history.tensor()
            for processor in self.processors:
                logits = processor(ids, logits)
        return logits

    def choose(self, scores: Tensor) -> list[int]:
        if not self.draws:
            # numpy's argmax is ten times faster than torch's.
            return (scores.numpy(force=True) if _is_host_float32(scores) else scores).argmax(-1).tolist()
        if self.top_k is None:
            return torch.multinomial(scores.softmax(-1), 1, generator=self.generator)[:, 0].tolist()
        scores = scores if _is_host_float32(scores) else scores.float().cpu()
        if not self.final_processors and cpu.serves(scores) and _can_draw_natively():
            return self._draw_natively(scores) or self._draw(scores)
        return self._draw(scores)

    def _draw_natively(self, scores: Tensor) -> list[int] | None:
        core, generator = cpu.core(), self.generator or torch.default_generator
        assert core is not None and self.top_k is not None
        return cpu.draw(core, scores, self.temperature, self.top_k, self.top_p, generator)

    def _draw(self, scores: Tensor) -> list[int]:
        # `torch.multinomial` divides each probability by an exponential number, and takes the largest quotient. Only
        # the candidates' numbers are worked out here, but the generator moves on as if all had been.
        rows, is_uniform = scores.numpy(force=True), _exponentials_come_from_uniforms()
        noise = torch.empty(rows.shape, dtype=torch.float64 if is_uniform else torch.float32, device="cpu")
        (noise.uniform_ if is_uniform else noise.exponential_)(generator=self.generator)
        chosen = []
        for row, numbers in zip(rows, noise.numpy(), strict=True):
            tokens, probabilities = self._candidates(row)
            divisors = -np.log1p(-numbers[tokens]) if is_uniform else numbers[tokens]
            chosen.append(int(tokens[(probabilities / divisors.astype(np.float32)).argmax()]))
        return chosen

    def _candidates(self, row: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that can be drawn, and their probabilities."""
        assert self.top_k is not None
        k = min(self.top_k, len(row))
        tokens = _at_least_the_best(row, k)
        scores = row[tokens] / np.float32(self.temperature)
        kept = scores >= np.sort(scores)[-min(k, len(scores))]
        tokens, scores = tokens[kept], scores[kept]
        if self.top_p < 1:
            scores[self._outside_top_p(tokens, scores, len(row))] = -np.inf
        for processor in self.final_processors:
            scores = processor(None, torch.from_numpy(scores)[None]).numpy()[0]
        return tokens, _softmax(scores)

    def _outside_top_p(self, tokens: np.ndarray, scores: np.ndarray, vocabulary: int) -> np.ndarray:
        """The places in `scores` of the least likely candidates, which together have at most 1 - top_p."""
        order = scores.argsort()
        sums = _softmax(scores[order]).cumsum(dtype=np.float64).astype(np.float32)
        count = np.count_nonzero(sums[:-1] <= np.float32(1 - self.top_p))
        if count and scores[order[count - 1]] == scores[order[count]]:
            # The cut falls among tokens that tie. Only torch's unstable sort of the whole row shows which it drops.
            row = np.full(vocabulary, -np.inf, np.float32)
            row[tokens] = scores
            order = tokens.searchsorted(torch.from_numpy(row).sort().indices.numpy()[-len(tokens) :])
        return order[:count]


def _compare_draws() -> list[tuple[Tensor, Tensor]]:
    one, other = (torch.Generator("cpu").manual_seed(0) for _ in range(2))
    native, plain = (Sampler(temperature=0.7, top_k=20, top_p=0.9, generator=each) for each in (one, other))
    scores = verification.sample(8, 999)
    same = [native._draw_natively(scores) == plain._draw(scores), torch.equal(one.get_state(), other.get_state())]
    return [(torch.tensor(same, device="cpu"), torch.ones(2, device="cpu"))]


def _can_draw_natively() -> bool:
    """The core makes torch's random numbers itself, so this build of torch must agree with it."""
    return _exponentials_come_from_uniforms() and verification.verified("The native draw", _HOST, _compare_draws)
