"""Every name of transformers and accelerate that is private or may move. tests/test_internals.py checks them."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from accelerate import dispatch_model
from accelerate.hooks import AlignDevicesHook, remove_hook_from_module
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer
from transformers.core_model_loading import ConversionOps
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import output_capturing
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

__all__ = [
    "Cache",
    "Conv1D",
    "ConversionOps",
    "DynamicCache",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "HfQuantizer",
    "QuantizationConfigMixin",
    "register_quantization_config",
    "register_quantizer",
    "tqdm",
]

ATTENTION_SETTING = "_attn_implementation_internal"  # A config's attribute.
PROCESSOR_FACTORY = "_get_logits_processor"  # A model's method, which `generate` calls on its own copy of the config.


def has_stock_loop(model: Any) -> bool:
    """Whether a model's `generate` and its sampling loop are the ones that all of transformers shares."""
    return all(getattr(type(model), name) is getattr(GenerationMixin, name) for name in ("generate", "_sample"))


def is_capturing_hook(hook: Callable[..., Any]) -> bool:
    """transformers leaves such hooks on a model for good once hidden states or attentions were asked for."""
    return getattr(hook, "__module__", None) == output_capturing.__name__


def captures_inner_outputs() -> bool:
    """Whether the running forward collects more than each layer's hidden states."""
    return any("hidden_states" not in key for key in output_capturing._active_collector.get() or ())


def only_aligns_devices(module: nn.Module) -> bool:
    """Whether a module's forward is wrapped by no more than accelerate's moving of inputs."""
    hook: Any = getattr(module, "_hf_hook", None)
    return type(hook) is AlignDevicesHook and not hook.offload


def class_made_by(auto_class: Any, model_type: str | None) -> Any:
    """The name of the class that an Auto class builds for a type of model, if it builds one."""
    return auto_class._model_mapping._model_mapping.get(model_type)


def declared_ties(model: nn.Module) -> Iterable[tuple[str, str]]:
    """Pairs of parameter names that transformers ties once they are loaded."""
    return getattr(model, "all_tied_weights_keys", {}).items()


def load_uncast(model: Any, keys: Iterable[str]) -> None:
    """Has the coming load hand over these tensors in the checkpoint's own dtype."""

    def plan(dtype: Any) -> dict[str, Any]:
        del model._get_dtype_plan
        return {**{f"^{key}$": None for key in keys}, **model._get_dtype_plan(dtype)}

    model._get_dtype_plan = plan


def after_tensors_load(model: Any, callback: Callable[[set[str], list[tuple[str, Any, Any]]], None]) -> None:
    """Calls callback(missing keys, misshapen tensors) before transformers allocates, initialises or ties anything."""

    def intercept(report: Any) -> None:
        del model.mark_tied_weights_as_initialized
        try:
            callback(set(report.missing_keys), sorted(report.mismatched_keys))
        except Exception:
            # transformers would print a report of these and raise an error of its own over ours.
            for entries in (report.missing_keys, report.mismatched_keys, report.conversion_errors):
                entries.clear()
            raise
        model.mark_tied_weights_as_initialized(report)

    model.mark_tied_weights_as_initialized = intercept


def mark_initialized(module: Any) -> None:
    """Keeps transformers' weight initialisation away from a module's packed bytes."""
    module.weight._is_hf_initialized = True


def restore_embed_scale(module: Any) -> None:
    """Gemma fills this buffer after loading, but only in a module that still has its own embedding class."""
    if isinstance(getattr(module, "embed_scale", None), Tensor):
        module.embed_scale.fill_(module.scalar_embed_scale)


def run_cpu_layers_on_cpu(model: Any) -> None:
    """Beside a GPU, accelerate takes "cpu" for storage and copies those weights over for every token."""
    devices = set(map(str, getattr(model, "hf_device_map", {}).values()))
    if "cpu" in devices and len(devices) > 1:
        remove_hook_from_module(model, recurse=True)
        dispatch_model(model, model.hf_device_map, main_device="cpu", skip_keys=model._skip_keys_device_placement)


@contextmanager
def saving_every_tensor(model: Any) -> Iterator[None]:
    """Some models leave out tables that only `from_pretrained` knows how to make again."""
    left_out, model._keys_to_ignore_on_save = model._keys_to_ignore_on_save, set()
    try:
        yield
    finally:
        model._keys_to_ignore_on_save = left_out


def own_configs(model: nn.Module) -> None:
    """Gives a model copies of its configs, which other models may have been built from too."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        if isinstance(vars(module).get("config"), PreTrainedConfig):
            vars(module)["config"] = copy.deepcopy(module.config, memo)


def mark_quantized(model: PreTrainedModel, quantizer: HfQuantizer) -> None:
    model.hf_quantizer, model.is_quantized = quantizer, True
    model.config.quantization_config = quantizer.quantization_config
    model.quantization_method = quantizer.quantization_config.quant_method
    # Packed tensors are saved under the model's own names: they cannot be split or stacked back into a legacy form.
    model._weight_conversions = []


def unmark_quantized(model: PreTrainedModel) -> None:
    model.hf_quantizer.remove_quantization_config(model)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module.config).pop("_is_quantized", None)
