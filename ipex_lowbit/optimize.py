"""`optimize_model`: select, quantize and fuse a model that is already in memory."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import nn

from .calibration import Calibration, calibrate
from .config import LowBitConfig
from .conversion import check_kv_cache, config_of, finish, pack
from .hf.arguments import drop_legacy_arguments
from .hf.checkpoint import load_low_bit, low_memory_init
from .hf.internals import tqdm
from .hf.quantizer import register_with
from .nn.convert import as_matrix, install
from .nn.host import keep_on_host
from .nn.packed import packed_weight, packed_weights
from .selection import Target, check_patterns, matches, select, token_embeddings

__all__ = ["load_low_bit", "low_memory_init", "optimize_model"]

Model = TypeVar("Model", bound=nn.Module)


class _Default(str):
    """Tells a format that was left out from the same one spelled out."""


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
    if earlier := config_of(model):
        config = _continuing(earlier, config, only_cache=low_bit is _SYM_INT4 and kv_cache is not None)
    elif (other := getattr(model, "quantization_method", None)) is not None and not _is_float_gguf(model):
        raise ValueError(
            f"The model is quantized with {getattr(other, 'value', other)} already. Start from float weights."
        )
    check_patterns(model, config)
    check_kv_cache(model, config)
    for name, _ in packed_weights(model):
        if any(matches(pattern, name) for pattern in config.modules_to_not_convert):
            raise ValueError(f"{name} is packed already, and cannot stay float. Start from the float model.")
    targets = [target for target in select(model, config).targets if _is_pending(target)]
    if targets and config.static_activations and calibration is None:
        raise ValueError("static_activations needs calibration data to take its scales from.")
    calibrated = Calibration() if calibration is None else calibrate(model, targets, config, calibration)
    packed = []
    for target in tqdm(targets, desc="Quantizing", delay=2):
        module = target.distinct[0]
        packed.append(pack(target, *calibrated.prepare(module, as_matrix(module, module.weight))))

    # Nothing below can be refused.
    for embedding in token_embeddings(model):
        keep_on_host(embedding, False)
    for target, weight in zip(targets, packed, strict=True):
        current = target.distinct[0].weight
        install(target.distinct, target.format, weight.to(current.device), current.dtype)
    calibrated.apply()
    register_with(model, config)
    finish(model, config)
    return model


def _is_float_gguf(model: Any) -> bool:
    """transformers decodes a GGUF file to floats, and still calls the model quantized."""
    return model.quantization_method == "gguf" and all(each.is_floating_point() for each in model.parameters())


def _continuing(earlier: LowBitConfig, config: LowBitConfig, only_cache: bool) -> LowBitConfig:
    """The options of a second call: what it leaves out stays as it was."""
    keep_format = only_cache or config.low_bit is None
    if not keep_format and earlier.low_bit not in (None, config.low_bit):
        raise ValueError(
            f"The model is {earlier.low_bit} already and cannot become {config.low_bit}: rounding twice loses "
            "accuracy. Start from the float model, or from dequantize(model)."
        )
    defaults = LowBitConfig()
    names = ("optimize_llm", "kv_cache", "cpu_embedding", "smooth_alpha", "static_activations")
    given = {name: getattr(config, name) for name in names if getattr(config, name) != getattr(defaults, name)}
    return earlier.replace(
        low_bit=earlier.low_bit if keep_format else config.low_bit,
        modules_to_not_convert=dict.fromkeys(earlier.modules_to_not_convert + config.modules_to_not_convert),
        overrides=earlier.overrides | config.overrides,
        **given if only_cache else given | {"optimize_llm": config.optimize_llm},
    )


def _is_pending(target: Target) -> bool:
    weight = packed_weight(target.distinct[0])
    if weight is not None and weight.matrix.format is not target.format:
        raise ValueError(f"{target.name} is {weight.matrix.format} already and cannot become {target.format.name}.")
    return weight is None
