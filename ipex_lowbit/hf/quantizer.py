"""The registered transformers quantizer: packs a float checkpoint tensor by tensor, or opens a packed one."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..config import METHOD, LowBitConfig
from ..conversion import check_kv_cache, finish, pack
from ..export import make_stock
from ..nn.convert import as_matrix, install
from ..nn.packed import PackedModule, packed_modules
from ..selection import Target, check_patterns, select
from . import internals, stored
from .mapped import MappedFiles


class _Packing(internals.ConversionOps):
    """One load of float weights. The modules stay stock until every tensor is in."""

    def __init__(self, model: nn.Module, config: LowBitConfig, files: MappedFiles, dtype: torch.dtype) -> None:
        check_patterns(model, config)
        if config.static_activations:
            raise ValueError(
                "static_activations needs calibration data: pass both to optimize_model or an AutoModel class."
            )
        self.model, self.files, self.dtype = model, files, dtype
        self.targets = select(model, config, loading=True).targets
        self.by_key = {f"{name}.weight": target for target in self.targets for name in target.modules}
        self.shapes = {key: model.get_parameter(key).shape for key in self.by_key}
        self.error: BaseException | None = None
        internals.load_uncast(model, self.by_key)

    def convert(self, input_dict: dict[str, Any], **kwargs: Any) -> dict[str, Tensor]:
        tensors = {key: value[0] if isinstance(value, list) else value for key, value in input_dict.items()}
        try:
            if self.error is None:
                return {
                    key: self._pack(key, tensor) if key in self.by_key else tensor for key, tensor in tensors.items()
                }
        except (ValueError, MemoryError) as error:
            self.error = error  # transformers would bury it in a report.
        return {}

    def _pack(self, key: str, tensor: Tensor) -> Tensor:
        target = self.by_key[key]
        if tensor.shape != self.shapes[key]:
            del self.by_key[key]  # transformers refuses it, or starts afresh under `ignore_mismatched_sizes`.
            return tensor
        packed = pack(target, as_matrix(target.modules[key.removesuffix(".weight")], tensor))
        self.files.release(tensor)
        return packed

    def loaded(self) -> None:
        if self.error:
            raise self.error
        for target in self.targets:
            self._install(target)

    def _install(self, target: Target) -> None:
        """What the checkpoint lacks, such as a new classifier, stays float for transformers to initialise."""
        loaded = [module for module in target.distinct if not module.weight.is_floating_point()]
        if not loaded:
            return
        weight = loaded[0].weight
        apart = [module for module in loaded[1:] if not torch.equal(module.weight.to(weight.device), weight)]
        for modules in ([each for each in target.distinct if each not in apart], *([each] for each in apart)):
            install(modules, target.format, (modules[0].weight if modules[0] in apart else weight).detach(), self.dtype)


@internals.register_quantizer(METHOD)
class LowBitQuantizer(internals.HfQuantizer):
    quantization_config: LowBitConfig
    state_to_save: dict[str, Tensor] | None = None
    _packing: _Packing | None = None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("Low-bit weights cannot be offloaded to disk. Give every module a device in device_map.")

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        stored.refuse_ipex_llm(vars(model.config))
        config = self.quantization_config = self.quantization_config.replace()  # The caller's stays as it is.
        check_kv_cache(model, config)
        files, dtype = MappedFiles(checkpoint_files or ()), model.config.dtype
        if self.pre_quantized:
            headers = stored.read_headers(checkpoint_files or ())
            stored.refuse_wrong_dtypes(config, headers)
            stored.install_empty(model, config, dtype)
        else:
            self._packing = _Packing(model, config, files, dtype)

        def loaded(missing: set[str], misshapen: list[tuple[str, Any, Any]]) -> None:
            packing, self._packing = self._packing, None
            if packing:
                packing.loaded()
            else:
                stored.refuse_misfits(self._really_missing(model, missing), misshapen)
            _settle(model, files)

        internals.after_tensors_load(model, loaded)

    def _really_missing(self, model: Any, missing: set[str]) -> set[str]:
        """Less what a tie will fill, and a head that the checkpoint's own architecture does not have."""
        filled: set[str] = set()
        ties = list(internals.declared_ties(model))
        for source in {source for _, source in ties}:
            group = {source, *(target for target, other in ties if other == source)}
            filled |= group if group - missing else set()
        if (
            type(model).__name__ not in (model.config.architectures or [type(model).__name__])
            and model.base_model is not model
        ):
            filled |= {
                key
                for key in missing
                if not key.startswith(f"{model.base_model_prefix}.")
                and not isinstance(model.get_submodule(key.rpartition(".")[0]), PackedModule)
            }
        return missing - filled

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._packing is not None and param_name in self._packing.by_key

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        target = self._packing.by_key.get(param_name) if self._packing else None
        return target.format.bits_per_weight / 8 if target else param.element_size()

    def get_quantize_ops(self) -> _Packing | None:
        return self._packing

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        internals.run_cpu_layers_on_cpu(model)
        for _, module in packed_modules(model):
            internals.restore_embed_scale(module)
        internals.mark_quantized(model, self)
        finish(model, self.quantization_config)

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> nn.Module:
        return make_stock(model, dtype or model.dtype)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        return self.state_to_save, {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # Through adapters.


def _settle(model: nn.Module, files: MappedFiles) -> None:
    """Moves what was loaded out of the mapped files, and has tied modules share the one tensor that was."""
    for tensor in (*model.parameters(), *model.buffers()):
        if (copy := files.copy_out(tensor)) is not tensor:
            tensor.data = copy
    for _, module in packed_modules(model):
        if module.weight.is_meta:
            module.weight = next((each.weight for each in module.tied_with if not each.weight.is_meta), module.weight)
        internals.mark_initialized(module)


def register_with(model: nn.Module, config: LowBitConfig) -> None:
    """Makes a transformers model that was converted in memory look like one that was loaded through the quantizer."""
    if isinstance(model, PreTrainedModel):
        if not hasattr(model, "hf_quantizer"):
            internals.own_configs(model)
        internals.mark_quantized(model, LowBitQuantizer(config))
