"""Has transformers' `from_pretrained` load another tool's checkpoint, without that tool's quantizer."""

import copy
from typing import Any

import torch
import transformers

from .. import transformers_internals as internals
from ..nn.readonly import dropping_writes
from ..nn.slots import packed_weights
from ..quantize.packing import check_kv_cache
from .arguments import HUB_ARGUMENTS
from .folder import ModelFolder
from .foreign_load import ForeignLoad, Request
from .quantizer import LowBitQuantizer, copy_out

_METHOD = "ipex_lowbit_foreign"  # This only picks the quantizer for a load. It is never saved.
_FOR_THE_MODEL = (*HUB_ARGUMENTS, "trust_remote_code", "code_revision", "dtype", "torch_dtype")


class _ForeignConfig(internals.QuantizationConfigMixin):
    def __init__(self, request: Request) -> None:
        self.quant_method, self.request = _METHOD, request

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@internals.register_quantizer(_METHOD)
class _ForeignQuantizer(LowBitQuantizer):
    """Once the model is loaded, a plain `LowBitQuantizer` takes this one's place."""

    _load: ForeignLoad

    def __init__(self, config: _ForeignConfig, **kwargs: Any) -> None:
        super().__init__(config.request.options, **kwargs)
        self._request = config.request

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        model.config.quantization_config = self.quantization_config
        vars(model.config).pop("transformers_weights", None)
        check_kv_cache(model, self.quantization_config)
        internals.complete_init(model)
        with torch.device("cpu"):  # transformers calls this on the meta device.
            load = self._load = ForeignLoad(model, self._request, list(checkpoint_files or ()))
        self._float_load = load.float_load

        def loaded(missing: set[str], misshapen: list[Any], unexpected: set[str]) -> None:
            copy_out(model, load.transformers_files)
            load.loaded(missing, misshapen, unexpected, self._device_map)
            for _, weight in packed_weights(model):
                internals.mark_initialized(weight)

        internals.after_tensors_load(model, loaded)
        internals.initialise_within(model, dropping_writes)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        skipping = internals.load_without(model, {*self._load.sources, *self._load.float_stacks}, self._load.taken)
        return [skipping, *super().update_weight_conversions(weight_conversions, model)]

    def _packed_size(self, param_name: str) -> float | None:
        return self._load.bytes_per_weight(param_name)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config = self._load.final_config()
        del self._load, self._float_load  # These hold the mapped files.
        LowBitQuantizer(config).postprocess_model(model)


def _forget_quantization(config: Any) -> None:
    for name in ("quantization_config", "compression_config"):
        vars(config).pop(name, None)
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            _forget_quantization(part)


def loading_arguments(
    folder: ModelFolder, request: Request, weights_file: str | None, arguments: dict[str, Any]
) -> dict[str, Any]:
    """Returns arguments under which a stock Auto class takes the checkpoint for a float one, and hands it to us."""
    config = arguments.get("config")
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        changes = {name: value for name, value in arguments.items() if name not in ("config", "dtype", "torch_dtype")}
        config, unused = transformers.AutoConfig.from_pretrained(
            config or folder.name, return_unused_kwargs=True, **changes
        )
        arguments = unused | {name: arguments[name] for name in _FOR_THE_MODEL if name in arguments}
    _forget_quantization(config)
    if weights_file:
        config.transformers_weights = weights_file
    return arguments | {"config": config, "quantization_config": _ForeignConfig(request)}
