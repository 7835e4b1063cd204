"""Gathers what each linear's inputs look like, in one streaming pass over the calibration data."""

from typing import Any

import torch
from torch import Tensor, nn

from .passes import observe, require_finite

_SAMPLE_TOKENS = 96


class Statistics:
    """Accumulates statistics per input channel. With `keep_sample`, `sample` is a uniform draw of whole tokens."""

    def __init__(self, keep_sample: bool) -> None:
        self.tokens, self.keep_sample = 0, keep_sample
        self.squares = self.largest = torch.zeros(())
        self.sample, self._priorities = torch.empty(0), torch.empty(0)
        self._generator = torch.Generator().manual_seed(0)

    def add(self, x: Tensor) -> None:
        x = x.detach().reshape(-1, x.shape[-1]).float()
        if not len(x):
            return
        self.tokens += len(x)
        self.squares = self.squares + x.square().sum(0).cpu()
        self.largest = torch.maximum(self.largest, x.abs().amax(0).cpu())
        if self.keep_sample:
            priorities = torch.cat([self._priorities, torch.rand(len(x), generator=self._generator)])
            self._priorities, kept = priorities.topk(min(_SAMPLE_TOKENS, len(priorities)))
            self.sample = torch.cat([self.sample, x.cpu()])[kept]

    @property
    def mean_square(self) -> Tensor:
        return self.squares / self.tokens


def gather(model: nn.Module, keep_sample: dict[nn.Module, bool], data: Any) -> dict[nn.Module, Statistics]:
    """Returns input statistics for each of the modules that the data reaches. The model is left as it was."""
    statistics = {module: Statistics(keep) for module, keep in keep_sample.items()}
    observe(model, statistics, data, lambda module, args, real: statistics[module].add(real(args[0])))
    require_finite(each.squares for each in statistics.values())
    return {module: each for module, each in statistics.items() if each.tokens}
