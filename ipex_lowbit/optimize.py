"""`optimize_model`: select, quantize and fuse a model that is already in memory."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import nn

from .hf.arguments import drop_legacy_arguments
from .hf.checkpoint import load_low_bit, low_memory_init
from .hf.in_place import convert_in_place
from .quantize.config import LowBitConfig

__all__ = ["load_low_bit", "low_memory_init", "optimize_model"]

Model = TypeVar("Model", bound=nn.Module)


class _Default(str):
    """Marks the default format, so that it can be told apart from the same name passed explicitly."""


_SYM_INT4 = _Default("sym_int4")


def optimize_model(
    model: Model,
    low_bit: str | None = _SYM_INT4,
    optimize_llm: bool = True,
    modules_to_not_convert: Iterable[str] | None = None,
    cpu_embedding: bool = False,
    *,
    kv_cache: str | None = None,
    overrides: Mapping[str, str] | None = None,
    calibration: Iterable[Any] | None = None,
    smooth_alpha: float = 0.5,
    static_activations: Iterable[str] = (),
    **legacy: Any,
) -> Model:
    """Quantizes a model's weights and fuses its layers, in place. docs/interface.md describes the options.

    Options and weights are checked first: after a `ValueError` the model is as it was.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"optimize_model takes a torch.nn.Module, not {type(model).__name__}.")
    config = LowBitConfig(
        low_bit,
        optimize_llm,
        modules_to_not_convert,
        cpu_embedding,
        kv_cache=kv_cache,
        overrides=overrides,
        smooth_alpha=smooth_alpha,
        static_activations=static_activations,
        **drop_legacy_arguments(legacy),
    )
    convert_in_place(model, config, calibration, only_kv_cache=low_bit is _SYM_INT4 and kv_cache is not None)
    return model
