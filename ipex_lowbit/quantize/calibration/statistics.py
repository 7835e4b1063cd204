"""Gathers what each linear's inputs look like, in one streaming pass over the calibration data."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...transformers_internals import tqdm

_SAMPLE_TOKENS = 96
_FORMS = "an iterable of model inputs: dicts of tensors, or tensors of token ids"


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


def _inputs(data: Any) -> Iterator[Any]:
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise ValueError(f"calibration is {_FORMS}; not {type(data).__name__}. Put a single batch in a list.")
    for number, item in enumerate(data):
        tensors = [
            each for each in (item.values() if isinstance(item, Mapping) else [item]) if isinstance(each, Tensor)
        ]
        if not tensors or not all(tensor.numel() for tensor in tensors):
            raise ValueError(
                f"Calibration item {number} is empty or holds no tensor ({type(item).__name__}). "
                f"calibration is {_FORMS}."
            )
        yield item[None] if isinstance(item, Tensor) and item.ndim == 1 and not item.is_floating_point() else item


def _run(model: Any, item: Any) -> None:
    like = next(parameter for parameter in model.parameters() if parameter.is_floating_point())

    def placed(value: Any) -> Any:
        return (
            value.to(like.device, like.dtype if value.is_floating_point() else None)
            if isinstance(value, Tensor)
            else value
        )

    if isinstance(item, Tensor):
        model(placed(item))
        return
    if "input_ids" not in item and hasattr(model, "get_text_features") and hasattr(model, "vision_model"):
        model = model.vision_model  # The item holds only images, so only the vision tower runs.
    model(**{name: placed(value) for name, value in item.items()})


def gather(model: nn.Module, keep_sample: dict[nn.Module, bool], data: Any) -> dict[nn.Module, Statistics]:
    """Returns input statistics for each of the modules that the data reaches. The model is left as it was."""
    statistics = {module: Statistics(keep) for module, keep in keep_sample.items()}
    real_tokens: Any = None

    def observe(module: nn.Module, args: tuple[Tensor, ...]) -> None:
        x = args[0]
        padded = isinstance(real_tokens, Tensor) and real_tokens.shape == x.shape[:-1]
        statistics[module].add(x[real_tokens.to(x.device).bool()] if padded else x)

    hooks = [module.register_forward_pre_hook(observe) for module in statistics]
    training = [module for module in model.modules() if module.training]
    count = 0
    try:
        model.eval()
        total = len(data) if hasattr(data, "__len__") else None
        for count, item in enumerate(tqdm(_inputs(data), desc="Calibrating", total=total), 1):
            real_tokens = item.get("attention_mask") if isinstance(item, Mapping) else None
            try:
                with torch.no_grad():
                    _run(model, item)
            except Exception as error:
                raise ValueError(f"The model cannot run calibration item {count - 1}: {error}") from error
    finally:
        for hook in hooks:
            hook.remove()
        for module in training:
            module.training = True
    if not count:
        raise ValueError(f"calibration is empty. It is {_FORMS}.")
    if not all(each.squares.isfinite().all() for each in statistics.values()):
        raise ValueError("The calibration data gives NaN or infinite activations.")
    return {module: each for module, each in statistics.items() if each.tokens}
