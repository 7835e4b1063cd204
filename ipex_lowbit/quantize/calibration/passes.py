"""Runs calibration data through a model, and shows each module's inputs to an observer."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import FallbackWarning
from ...transformers_internals import tqdm

FORMS = "an iterable of model inputs: dicts of tensors, or tensors of token ids"

# It gets a module, the arguments of its forward in order, and a function that drops the padding from any of those.
Observer = Callable[[nn.Module, tuple[Any, ...], Callable[[Tensor], Tensor]], None]


def _inputs(data: Any) -> Iterator[Any]:
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise ValueError(f"calibration is {FORMS}; not {type(data).__name__}. Put a single batch in a list.")
    for number, item in enumerate(data):
        tensors = [
            each for each in (item.values() if isinstance(item, Mapping) else [item]) if isinstance(each, Tensor)
        ]
        if not tensors or not all(tensor.numel() for tensor in tensors):
            raise ValueError(
                f"Calibration item {number} is empty or holds no tensor ({type(item).__name__}). "
                f"calibration is {FORMS}."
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


def observe(model: nn.Module, modules: Iterable[nn.Module], data: Any, observer: Observer) -> None:
    """Calls the observer before each forward of the modules. The model is left as it was."""
    mask: Any = None

    def real(x: Tensor) -> Tensor:
        """Experts get a batch's tokens in one dimension."""
        is_padded = isinstance(mask, Tensor) and x.shape[:-1] in (mask.shape, (mask.numel(),))
        return x[mask.to(x.device).bool().view(x.shape[:-1])] if is_padded and not mask.all() else x

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        observer(module, inspect.signature(module.forward).bind(*args, **kwargs).args if kwargs else args, real)

    hooks = [module.register_forward_pre_hook(hook, with_kwargs=True) for module in modules]
    training = [module for module in model.modules() if module.training]
    count = 0
    try:
        model.eval()
        total = len(data) if hasattr(data, "__len__") else None
        for count, item in enumerate(tqdm(_inputs(data), desc="Calibrating", total=total), 1):
            mask = item.get("attention_mask") if isinstance(item, Mapping) else None
            try:
                with torch.no_grad(), warnings.catch_warnings():
                    warnings.simplefilter("ignore", FallbackWarning)  # A hook sends a fused layer down its stock path.
                    _run(model, item)
            except Exception as error:
                raise ValueError(f"The model cannot run calibration item {count - 1}: {error}") from error
    finally:
        for each in hooks:
            each.remove()
        for module in training:
            module.training = True
    if not count:
        raise ValueError(f"calibration is empty. It is {FORMS}.")


def require_finite(sums: Iterable[Tensor]) -> None:
    if not all(each.isfinite().all() for each in sums):
        raise ValueError("The calibration data gives NaN or infinite activations.")
