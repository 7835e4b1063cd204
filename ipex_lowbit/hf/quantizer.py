"""The registered transformers quantizer: packs a float checkpoint tensor by tensor, or opens a packed one."""

import os
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..config import METHOD, LowBitConfig
from ..conversion import check_kv_cache, finish, pack
from ..export import make_stock
from ..nn.convert import as_matrix, install_matrix
from ..nn.matrix import PackedMatrix
from ..nn.packed import matrix_shape, packed_weights
from ..nn.readonly import dropping_writes
from ..selection import Target, check_patterns, select
from . import internals, stored
from .foreign import refuse_packed_tensors
from .mapped import MappedFiles
from .saving import record_contents, stored_state


class _Packing(internals.ConversionOps):
    """One load of float weights. The modules stay stock until every tensor is in."""

    def __init__(self, model: nn.Module, config: LowBitConfig, files: MappedFiles, dtype: torch.dtype) -> None:
        check_patterns(model, config)
        if config.static_activations:
            raise ValueError(
                "static_activations needs calibration data: pass both to optimize_model or an AutoModel class."
            )
        self.files, self.dtype_of = files, internals.planned_dtypes(model, dtype)
        self.targets = select(model, config, loading=True).targets
        self.by_key = {f"{name}.weight": target for target in self.targets for name in target.modules}
        self.shapes = {key: model.get_parameter(key).shape for key in self.by_key}
        self.columns = {target.name: matrix_shape(target.distinct[0])[1] for target in self.targets}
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

    def loaded(self, missing: set[str], misshapen: list[tuple[str, Any, Any]], surplus: set[str]) -> None:
        if self.error:
            raise self.error
        if missing:
            refuse_packed_tensors("The checkpoint", surplus)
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
            packed = (modules[0].weight if modules[0] in apart else weight).detach()
            matrix = PackedMatrix(target.format, self.columns[target.name], packed)
            install_matrix(modules, matrix, self.dtype_of(f"{target.name}.weight"))


class _Opening:
    """One load of packed weights. Until every tensor is in, the modules stay stock around bare bytes."""

    def __init__(self, model: Any, config: LowBitConfig, files: list[str], dtype: torch.dtype) -> None:
        self.model, self.files, self.dtype_of = model, files, internals.planned_dtypes(model, dtype)
        self.versions = stored.versions(files)
        stored.refuse_wrong_dtypes(config, stored.read_headers(files, config))
        self.groups = stored.packed_groups(model, config)
        for group in self.groups:
            for module in group.modules.values():
                (_, shape), *scales = group.shapes.items()
                module.weight = nn.Parameter(torch.empty(shape, dtype=torch.uint8, device="meta"), False)
                for name, shape in scales:
                    module.register_buffer(name, torch.empty(shape, dtype=torch.float32, device="meta"))

    def loaded(self, missing: set[str], misshapen: list[tuple[str, Any, Any]], surplus: set[str]) -> None:
        stored.refuse_if_replaced(self.files, self.versions)
        stored.refuse_misfits(self._really_missing(missing), misshapen)
        if surplus and self._is_as_saved():
            stored.refuse_surplus(self.model, surplus)
        declared = {name for pair in internals.declared_ties(self.model) for name in pair}
        for group in self.groups:
            name = next(name for name in group.modules if f"{name}.weight" not in missing)
            tensors = {leaf: getattr(group.modules[name], leaf) for leaf in group.shapes}
            for module in group.modules.values():
                for leaf in group.shapes:
                    module._buffers.pop(leaf, None)
            group.install(tensors, self.dtype_of(f"{name}.weight"))
            # transformers would overwrite a weight that it misses, unless the config tells it of the tie.
            missing -= {f"{name}.{leaf}" for name in group.modules for leaf in group.shapes} - declared

    def _has_the_saved_class(self) -> bool:
        name = type(self.model).__name__
        return name in (self.model.config.architectures or [name])

    def _is_as_saved(self) -> bool:
        """False if the caller asked for another head, fewer layers or the like. transformers then lists the rest."""
        kind = type(self.model)
        try:
            with torch.device("meta"):
                saved = kind(type(self.model.config).from_pretrained(os.path.dirname(self.files[0])))
        except Exception:  # The model takes more than its config to build.
            return False
        return (
            self._has_the_saved_class()
            and dict(saved.named_modules()).keys() == dict(self.model.named_modules()).keys()
        )

    def _really_missing(self, missing: set[str]) -> set[str]:
        """Less what a tie will fill, and a head that the checkpoint's own architecture does not have."""
        model, filled = self.model, set[str]()
        ties = list(internals.declared_ties(model))
        packed = [{f"{name}.weight" for name in group.modules} for group in self.groups]
        declared = [{source, *(target for target, other in ties if other == source)} for _, source in ties]
        all_packed = set().union(*packed)
        for group in (*packed, *(each - all_packed for each in declared)):
            filled |= group if group - missing else set()
        if not self._has_the_saved_class() and model.base_model is not model:
            filled |= {key for key in missing - all_packed if not key.startswith(f"{model.base_model_prefix}.")}
        return missing - filled


@internals.register_quantizer(METHOD)
class LowBitQuantizer(internals.HfQuantizer):
    quantization_config: LowBitConfig
    _packing: _Packing | None = None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("Low-bit weights cannot be offloaded to disk. Give every module a device in device_map.")

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        stored.refuse_ipex_llm(vars(model.config))
        config = self.quantization_config = self.quantization_config.replace()  # The caller's stays as it is.
        check_kv_cache(model, config)
        internals.complete_init(model)
        files, dtype = MappedFiles(checkpoint_files or ()), model.config.dtype
        load: _Opening | _Packing
        if self.pre_quantized:
            load = _Opening(model, config, list(checkpoint_files or ()), dtype)
        else:
            load = self._packing = _Packing(model, config, files, dtype)

        def loaded(*report: Any) -> None:
            self._packing = None
            _copy_out(model, files)
            load.loaded(*report)
            for _, weight in packed_weights(model):
                internals.mark_initialized(weight)

        internals.after_tensors_load(model, loaded)
        internals.initialise_within(model, dropping_writes)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._packing is not None and param_name in self._packing.by_key

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        target = self._packing.by_key.get(param_name) if self._packing else None
        return target.format.bits_per_weight / 8 if target else param.element_size()

    def get_quantize_ops(self) -> _Packing | None:
        return self._packing

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        internals.run_cpu_layers_on_cpu(model)
        internals.mark_quantized(model, self)
        finish(model, self.quantization_config)

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> nn.Module:
        return make_stock(model, dtype or model.dtype)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """For code that calls the class's `save_pretrained` in place of the model's own."""
        record_contents(model, self.quantization_config)
        return stored_state(model, self.quantization_config), stored.format_marks(self.quantization_config)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # Through adapters.


def _copy_out(model: nn.Module, files: MappedFiles) -> None:
    """Moves what was loaded out of the mapped files."""
    for tensor in (*model.parameters(), *model.buffers()):
        if (copy := files.copy_out(tensor)) is not tensor:
            tensor.data = copy


def register_with(model: nn.Module, config: LowBitConfig) -> None:
    """Makes a transformers model that was converted in memory look like one that was loaded through the quantizer."""
    if isinstance(model, PreTrainedModel):
        if not isinstance(getattr(model, "hf_quantizer", None), LowBitQuantizer):
            internals.own_configs(model)
        internals.mark_quantized(model, LowBitQuantizer(config))
