"""The registered transformers quantizer: packs a float checkpoint tensor by tensor, or opens a packed one."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import transformers_internals as internals
from ..nn.readonly import dropping_writes
from ..nn.shards import refuse_if_sharded
from ..nn.slots import packed_weights
from ..nn.weight import PackedWeight
from ..quantize.config import METHOD, LowBitConfig
from ..quantize.packing import check_kv_cache
from ..quantize.shard_plan import ShardPlan
from ..quantize.small_models import warn_if_coarse
from . import stored
from .conversion import finish
from .distributed import check_distributed_config, shard
from .export import make_stock
from .loads import FloatLoad, PackedLoad, ReleasingSources
from .mapped import MappedFiles
from .saving import record_contents, stored_state


class _ShardedLoad(NamedTuple):
    device: torch.device
    files: MappedFiles
    plan: ShardPlan | None  # A packed checkpoint is planned once it is loaded.


def _is_xpu(place: Any) -> bool:
    return torch.xpu.is_available() if isinstance(place, int) else str(place).startswith("xpu")


@internals.register_quantizer(METHOD)
class LowBitQuantizer(internals.HfQuantizer):
    quantization_config: LowBitConfig
    _float_load: FloatLoad | None = None
    _sharded_load: _ShardedLoad | None = None
    _device_map: Any = None

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError("Low-bit weights cannot be offloaded to disk. Give every module a device in device_map.")
        self._device_map = device_map  # transformers calls this again once it has settled a map such as "auto".

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        stored.refuse_ipex_llm(vars(model.config))
        given = self.quantization_config
        config = self.quantization_config = given.replace()  # The caller's config must not change.
        check_kv_cache(model, config)
        internals.complete_init(model)
        files, dtype = MappedFiles(checkpoint_files or ()), model.config.dtype
        load: PackedLoad | FloatLoad
        if self.pre_quantized:
            load = PackedLoad(model, config, list(checkpoint_files or ()), dtype)
        else:
            load = self._float_load = FloatLoad(model, given, files, dtype)

        def distribute(distributed: Any) -> None:
            check_distributed_config(distributed)
            rank, size, device_map = torch.distributed.get_rank(), distributed.tp_size, kwargs["device_map"]
            plan = load.plan_shards(model, rank, size) if isinstance(load, FloatLoad) else None
            self._sharded_load, device_map[""] = _ShardedLoad(device_map[""], files, plan), torch.device("cpu")

        def loaded(*report: Any) -> None:
            self._float_load = None
            internals.end_sharding_interception(model)
            copy_out(model, files, keeps_bytes=self._sharded_load is not None)
            load.loaded(*report)
            for _, weight in packed_weights(model):
                internals.mark_initialized(weight)
            if isinstance(load, FloatLoad):
                warn_if_coarse(model, [target.format for target in load.targets])

        internals.instead_of_sharding(model, distribute)
        internals.after_tensors_load(model, loaded)
        internals.initialise_within(model, dropping_writes)

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        if self.pre_quantized:  # A low-bit checkpoint holds each tensor as the model does.
            return [each for each in weight_conversions if not internals.is_converter(each)]
        if self._float_load is None:
            return weight_conversions
        wrap = partial(ReleasingSources, self._float_load.files)
        return [
            internals.with_first_operation(each, wrap) if internals.is_converter(each) else each
            for each in weight_conversions
        ]

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._float_load is not None and param_name in self._float_load.by_key

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """With the map settled, transformers asks only to allocate the whole model at once. An A770 stops at 4 GB."""
        if isinstance(self._device_map, dict) and any(map(_is_xpu, self._device_map.values())):
            return 0
        return self._packed_size(param_name) or param.element_size()

    def _packed_size(self, param_name: str) -> float | None:
        target = self._float_load.by_key.get(param_name) if self._float_load else None
        return target.format.bits_per_weight / 8 if target else None

    def get_quantize_ops(self) -> FloatLoad | None:
        return self._float_load

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        internals.run_cpu_layers_on_cpu(model)
        internals.mark_quantized(model, self)
        sharded, self._sharded_load = self._sharded_load, None
        if sharded:
            shard(model, self.quantization_config, sharded.device, sharded.plan, sharded.files.release)
            _copy_out_packed(model, sharded.files)
        finish(model, self.quantization_config)
        if sharded:
            model.to(sharded.device)

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> nn.Module:
        refuse_if_sharded(model, "dequantize")
        return make_stock(model, dtype or model.dtype)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        """Returns the tensors and metadata to save, when the class's `save_pretrained` is called, not the model's."""
        refuse_if_sharded(model, "save")
        record_contents(model, self.quantization_config)
        return stored_state(model, self.quantization_config), stored.format_checksum(self.quantization_config)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True  # The model trains through adapters.


def copy_out(model: nn.Module, files: MappedFiles, keeps_bytes: bool = False) -> None:
    """Moves what was loaded out of the mapped files. With `keeps_bytes`, packed weights stay until they are cut."""
    parameters = (each for each in model.parameters() if not keeps_bytes or each.dtype != torch.uint8)
    for tensor in (*parameters, *model.buffers()):
        if (copy := files.copy_out(tensor)) is not tensor:
            tensor.data = copy


def _copy_out_packed(model: nn.Module, files: MappedFiles) -> None:
    for _, weight in packed_weights(model):
        if (copy := files.copy_out(weight.matrix.data)) is not weight.matrix.data:
            weight.data = PackedWeight.of(weight.matrix.with_data(copy), weight.dtype, weight.transposed, weight.stack)


def register_with(model: nn.Module, config: LowBitConfig) -> None:
    """Makes a transformers model that was converted in memory look like one that was loaded through the quantizer."""
    if isinstance(model, PreTrainedModel):
        if not isinstance(getattr(model, "hf_quantizer", None), LowBitQuantizer):
            internals.own_configs(model)
        internals.mark_quantized(model, LowBitQuantizer(config))
