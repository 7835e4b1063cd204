"""Selects, quantizes and fuses a model whose float weights are in memory."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ..nn.convert import install
from ..nn.host import keep_on_host
from ..nn.shards import refuse_if_sharded
from ..nn.slots import packed_weights
from ..quantize.calibration import Calibration, calibrate, calibrated_linears
from ..quantize.calibration.rotations import is_rotated
from ..quantize.config import LowBitConfig, config_of
from ..quantize.packing import check_kv_cache, pack
from ..quantize.selection import Target, check_patterns, matches, select, token_embeddings
from ..quantize.small_models import warn_if_coarse
from ..transformers_internals import has_distributed_tensors, tqdm
from .conversion import finish
from .drafts import plan_in_place
from .quantizer import register_with


def convert_in_place(
    model: nn.Module, config: LowBitConfig, calibration: Iterable[Any] | None = None, only_kv_cache: bool = False
) -> None:
    """Quantizes and fuses the model. With `only_kv_cache`, one that is converted already keeps its weight format."""
    if has_distributed_tensors(model):
        raise ValueError(
            "The model is sharded by transformers, and its weights cannot be packed. Give from_pretrained the low-bit "
            "options together with distributed_config."
        )
    if earlier := config_of(model):
        config = _merge_configs(earlier, config, only_kv_cache)
    elif (other := getattr(model, "quantization_method", None)) is not None and not _is_float_gguf(model):
        raise ValueError(
            f"The model is quantized with {getattr(other, 'value', other)} already. Start from float weights."
        )
    check_patterns(model, config)
    check_kv_cache(model, config)
    for name, _ in packed_weights(model):
        if any(matches(pattern, name) for pattern in config.modules_to_not_convert):
            raise ValueError(f"{name} is packed already, and cannot stay float. Start from the float model.")
    targets = [target for target in select(model, config).targets if _needs_packing(target)]
    if targets and config.static_activations and calibration is None:
        raise ValueError("static_activations needs calibration data to take its scales from.")
    if calibration is not None or any(is_rotated(target.format) for target in targets):
        refuse_if_sharded(model, "calibrate")
    calibrated = _calibrate(model, targets, config, calibration)
    packed = []
    for target in tqdm(targets, desc="Quantizing", delay=2):
        slot = target.distinct[0]
        packed.append(pack(target, *calibrated.prepare(slot.module, slot.oriented(slot.weight))))
    warn_if_coarse(model, [target.format for target in targets])

    # Every check has passed by here, so a refusal never leaves the model half converted.
    for embedding in token_embeddings(model):
        keep_on_host(embedding, False)
    for target, weight in zip(targets, packed, strict=True):
        current, layout = target.distinct[0].weight, target.distinct[0].layout
        matrix = target.matrix(layout.cols, weight.to(current.device))
        install(target.distinct, layout.weight(matrix, current.dtype))
    calibrated.apply()
    register_with(model, config)
    finish(model, config)


def _calibrate(model: nn.Module, targets: list[Target], config: LowBitConfig, data: Any) -> Calibration:
    if any(is_rotated(target.format) for target in targets):
        has_others = bool(calibrated_linears(targets))
        data = list(data) if has_others and isinstance(data, Iterator) else data
        plan_in_place(model, targets, config, data)
        data = data if has_others else None
    return Calibration() if data is None else calibrate(model, targets, config, data)


def _is_float_gguf(model: Any) -> bool:
    """Returns whether the model is a GGUF file decoded to floats, which transformers still calls quantized."""
    return model.quantization_method == "gguf" and all(each.is_floating_point() for each in model.parameters())


def _merge_configs(earlier: LowBitConfig, config: LowBitConfig, only_kv_cache: bool) -> LowBitConfig:
    """Returns the options for a second conversion of a model. Those that it leaves out keep their earlier values."""
    keep_format = only_kv_cache or config.low_bit is None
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
        **given if only_kv_cache else given | {"optimize_llm": config.optimize_llm},
    )


def _needs_packing(target: Target) -> bool:
    weight = target.distinct[0].packed
    if weight is not None and weight.matrix.format is not target.format:
        raise ValueError(f"{target.name} is {weight.matrix.format} already and cannot become {target.format.name}.")
    return weight is None
