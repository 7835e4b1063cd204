"""The private names of transformers that the package relies on."""

import copy
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import dispatch_model
from accelerate.hooks import AlignDevicesHook, remove_hook_from_module
from torch import Tensor, nn
from transformers import AttentionInterface, GenerationMixin, PreTrainedConfig, PreTrainedModel, masking_utils
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
    LinearAttentionLayer,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps, Transpose, WeightRenaming, dot_natural_key, rename_source_key
from transformers.distributed.utils import is_dtensor
from transformers.generation.continuous_batching.requests import GenerationOutput, RequestStatus
from transformers.generation.utils import GENERATION_MODES_MAPPING, MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL
from transformers.initialization import no_init_weights
from transformers.integrations import moe
from transformers.integrations.accelerate import get_device
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils import output_capturing
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

from .introspection import home_of, is_patched, with_wrappers

__all__ = [
    "Cache",
    "Conv1D",
    "ConversionOps",
    "DynamicCache",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "EncoderDecoderCache",
    "GenerationOutput",
    "HfQuantizer",
    "LinearAttentionLayer",
    "QuantizationConfigMixin",
    "RequestStatus",
    "no_init_weights",
    "register_quantization_config",
    "register_quantizer",
    "tqdm",
]

ATTENTION_SETTING = "_attn_implementation_internal"  # A config keeps the name of its attention function here.
EXPERTS_SETTING = "_experts_implementation_internal"
SDPA_MODULE = "transformers.integrations.sdpa_attention"
# The arguments of `generate` that bear on the prompt alone.
PROMPT_ARGUMENTS = {
    *MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL,
    *("inputs_embeds", "token_type_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw", "second_per_grid_ts"),
    *("image_position_ids", "video_position_ids"),
}
# A processor's outputs that have an entry for each token.
PER_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "cross_attention_mask")
# Whisper's own `generate` runs the shared one on each segment of the audio.
_WHISPER_GENERATION = "transformers.models.whisper.generation_whisper"
_LOOP_METHODS = ("generate", "_sample", "_assisted_decoding", "_prefill", "_update_model_kwargs_for_generation")
# Given any custom loop, these would drop the streamer and the tokenizer, and the modes that live on the Hub. Each has
# the loop at this place among its arguments.
_CUSTOM_LOOP_READERS = {"_extract_generation_mode_kwargs": 0, "_get_deprecated_gen_repo": 2}


def attention_tables(value: object) -> tuple[dict[str, Any], ...]:
    """The dicts in which a registry of attention functions keeps them, if `value` is one."""
    registry: Any = value
    return (registry._local_mapping, registry._global_mapping) if isinstance(value, AttentionInterface) else ()


def has_stock_masks(config: Any) -> bool:
    """Whether a model with this config would make its masks with transformers' own code."""
    name = vars(config).get(ATTENTION_SETTING)
    if name not in ("sdpa", "eager"):
        return False
    parts = (
        masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[name],
        masking_utils.causal_mask_function,
        masking_utils.sliding_window_overlay,
        masking_utils.padding_mask_function,
        masking_utils.bidirectional_mask_function,
    )
    return not any(is_patched(each, masking_utils.__name__) for each in parts)


def stock_mask(config: Any, x: Tensor, padding_mask: Any, cache: Any, layer_idx: int | None, sliding: bool) -> Any:
    """The mask that a decoder would have given the layer that has that place in the cache."""
    create = masking_utils.create_sliding_window_causal_mask if sliding else masking_utils.create_causal_mask
    return create(config, x, padding_mask, cache, layer_idx=layer_idx)


def stock_bidirectional_mask(config: Any, x: Tensor, padding_mask: Any, sliding: bool) -> Any:
    masks = masking_utils
    create = masks.create_bidirectional_sliding_window_mask if sliding else masks.create_bidirectional_mask
    return create(config=config, inputs_embeds=x, attention_mask=padding_mask)


def stock_recurrent_mask(config: Any, x: Tensor, padding_mask: Any) -> Any:
    return masking_utils.create_recurrent_attention_mask(config, x, padding_mask)


def has_plain_gate(experts: Any) -> bool:
    """Whether a module of transformers' experts interface only activates the gate and multiplies by it."""
    return type(experts)._apply_gate is moe._default_apply_gate and not experts.has_post_expert_norm


def replaced_loop_method(model: Any) -> str | None:
    """Names a part of the generation loop that this model does not share with all of transformers, if there is one."""
    for name in (*_LOOP_METHODS, "prepare_inputs_for_generation"):
        method = getattr(type(model), name)
        is_own = name in _LOOP_METHODS and method is not getattr(GenerationMixin, name)
        is_own &= home_of(with_wrappers(method)[-1]) != _WHISPER_GENERATION
        if (
            is_own
            or (name != "generate" and name in vars(model))
            or all(is_patched(method, home) for home in (type(model).__module__, _WHISPER_GENERATION))
        ):
            return name
    return None


def stock_preparation_for(loop: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """Methods for a model, under which `generate(custom_generate=loop)` prepares all that it does for a stock loop."""
    return {name: partial(_call_without_loop, name, place, loop) for name, place in _CUSTOM_LOOP_READERS.items()}


def _call_without_loop(name: str, place: int, loop: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) > place and args[place] is loop:
        args = (*args[:place], None, *args[place + 1 :])
    return getattr(type(model), name)(model, *args, **kwargs)


def stock_loop(model: Any, mode: Any) -> Callable[..., Any]:
    return getattr(type(model), GENERATION_MODES_MAPPING[mode])


def unmasked_length(generation_config: Any) -> int:
    """The length of the attention mask that `generate` has dropped because it was all ones, or -1."""
    return getattr(generation_config, "_mask_length", -1)


def special_tokens(generation_config: Any) -> tuple[Tensor | None, Tensor | None]:
    """The padding token and the end tokens, once `generate` has settled them."""
    return generation_config._pad_token_tensor, generation_config._eos_token_tensor


def is_callers_cache(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False)


def stock_prefill(model: Any, ids: Tensor, generation_config: Any, arguments: dict[str, Any]) -> Any:
    return model._prefill(ids, generation_config, arguments, is_first_iteration=not generation_config.is_assistant)


def extended_arguments(model: Any, arguments: dict[str, Any], tokens: int) -> dict[str, Any]:
    """A copy of a prompt's model arguments in which the mask and the positions cover `tokens` more."""
    return model._update_model_kwargs_for_generation({}, dict(arguments), model.config.is_encoder_decoder, tokens)


def arguments_after(model: Any, output: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The model arguments for the token that follows a forward's output."""
    return model._update_model_kwargs_for_generation(output, arguments, model.config.is_encoder_decoder)


def prompt_lookup(model: Any, generation_config: Any, ids: Tensor, processors: Any, arguments: dict[str, Any]) -> Any:
    """The object whose `get_candidates` drafts tokens from the text so far."""
    return model._get_candidate_generator(generation_config, ids, ids, processors, arguments)


def settled_config(model: Any, generation_config: Any, options: dict[str, Any]) -> tuple[Any, set[str]]:
    """A new generation config with the model's defaults, the options and the special tokens; and unknown options."""
    config, unknown = model._prepare_generation_config(generation_config, **options)
    if config.eos_token_id is None:
        config.eos_token_id = getattr(model.config, "eos_token_id", None)
    model._prepare_special_tokens(config, True, device=model.device)
    return config, set(unknown)


def logits_processors(model: Any, generation_config: Any, prompt: Tensor, start: int) -> Any:
    """`start` is the length of the text before the first new token: the prompt's, unless an encoder reads that."""
    return model._get_logits_processor(generation_config, start, prompt, device=prompt.device)


def stopping_criteria(model: Any, generation_config: Any, tokenizer: Any) -> Any:
    return model._get_stopping_criteria(generation_config, [], tokenizer)


def is_capturing_hook(hook: Callable[..., Any]) -> bool:
    """Whether a hook is one that transformers leaves on a model once hidden states or attentions were asked for."""
    return getattr(hook, "__module__", None) == output_capturing.__name__


def captured_inner_outputs() -> list[str]:
    """What the running forward collects besides each layer's hidden states."""
    return [key for key in output_capturing._active_collector.get() or () if "hidden_states" not in key]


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


def planned_dtypes(model: Any, dtype: Any) -> Callable[[str], Any]:
    """The dtype in which a load would hold each tensor: some models keep a few modules in float32."""
    plan = type(model)._get_dtype_plan(model, dtype)
    return lambda key: next((kept for glob, kept in plan.items() if re.search(glob.replace("*", ".*"), key)), dtype)


def complete_init(model: Any) -> None:
    """Remote code that was written for older releases may not call `post_init`, on which loading relies."""
    if not hasattr(model, "all_tied_weights_keys"):
        model.post_init()


def after_tensors_load(model: Any, callback: Callable[[set[str], list[tuple[str, Any, Any]], set[str]], None]) -> None:
    """Calls callback(missing, misshapen, surplus) before transformers allocates, initialises or ties anything.

    The callback removes from `missing` what it fills.
    """

    def intercept(report: Any) -> None:
        del model.mark_tied_weights_as_initialized
        remarked = copy.copy(report)
        model._adjust_missing_and_unexpected_keys(remarked)
        try:
            callback(report.missing_keys, sorted(report.mismatched_keys), set(remarked.unexpected_keys))
        except Exception:
            # transformers would print a report of these and raise an error of its own over ours.
            for entries in (report.missing_keys, report.mismatched_keys, report.conversion_errors):
                entries.clear()
            raise
        model.mark_tied_weights_as_initialized(report)

    model.mark_tied_weights_as_initialized = intercept


def initialise_within(model: Any, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Has the coming load run the model's initialiser inside a context."""

    def intercept(*args: Any, **kwargs: Any) -> None:
        del model._initialize_missing_keys
        with context():
            model._initialize_missing_keys(*args, **kwargs)

    model._initialize_missing_keys = intercept


def mark_initialized(weight: Any) -> None:
    weight._is_hf_initialized = True


def run_cpu_layers_on_cpu(model: Any) -> None:
    """Beside a GPU, accelerate takes "cpu" for storage and copies those weights over for every token."""
    devices = set(map(str, getattr(model, "hf_device_map", {}).values()))
    if "cpu" in devices and len(devices) > 1:
        remove_hook_from_module(model, recurse=True)
        dispatch_model(model, model.hf_device_map, main_device="cpu", skip_keys=model._skip_keys_device_placement)


def saves_only_adapter(model: nn.Module) -> bool:
    """Whether a model saves its adapter alone, as one does after its own `add_adapter` or `load_adapter`."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


class _Saver(HfQuantizer):
    """Hands `save_pretrained` the tensors and the metadata to write."""

    is_trainable = False
    contents: tuple[Any, dict[str, str]]

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        return self.contents


def twin_to_save(model: Any, config: Any, state: dict[str, Tensor] | None, metadata: dict[str, str]) -> Any:
    """A shallow copy whose `save_pretrained` writes these. The model itself may be in use, or in another save."""
    twin, saver = copy.copy(model), _Saver(config)
    saver.contents, twin.config = (state, metadata), copy.deepcopy(model.config)
    twin._keys_to_ignore_on_save = set()  # Some models leave out tables that only `from_pretrained` makes again.
    mark_quantized(twin, saver)
    return twin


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
    if "hf_quantizer" in vars(model):
        model.hf_quantizer.remove_quantization_config(model)
    for name in ("_is_quantized", "quantization_config"):  # A base model shares the config of the model around it.
        vars(model.config).pop(name, None)


# Tensor parallelism, for which transformers starts the process group.


def instead_of_sharding(model: Any, callback: Callable[[Any], None]) -> None:
    """If the coming load has several processes, calls callback(distributed config), and transformers shards nothing."""

    def intercept(config: Any) -> tuple[dict[str, str], ...]:
        del model._resolve_parallel_plans
        model._tp_plan = {}
        callback(config)
        return {}, {}, {}

    model._resolve_parallel_plans = intercept


def end_sharding_interception(model: Any) -> None:
    vars(model).pop("_resolve_parallel_plans", None)


def default_rank_device() -> torch.device:
    """The kind of device that transformers gives each rank."""
    return torch.accelerator.current_accelerator() or torch.device("cpu")


def start_ranks(config: Any, device_map: Any) -> tuple[torch.device, Any]:
    """Starts the process group as a load would. Returns this rank's device, and the meshes for `mark_distributed`."""
    return PreTrainedModel.prepare_distribute_model(config, device_map)[1:]


def mark_distributed(model: Any, config: Any, meshes: Any) -> None:
    """Makes a model that was sharded after its load look like one that was sharded during it."""
    instead_of_sharding(model, lambda config: None)
    model.maybe_distribute_model(model, config, meshes)


def has_distributed_tensors(model: nn.Module) -> bool:
    return any(map(is_dtensor, model.parameters()))


# The experts interface, which `use_experts_implementation` gives a class.


def is_experts(module: nn.Module) -> bool:
    return "_is_expert_parallel" in vars(module) and "has_gate" in vars(module)


def has_interface_forward(experts_class: Any) -> bool:
    """Whether a class of experts lets its config choose the forward, which shows that the generic one serves it."""
    functions = with_wrappers(experts_class.forward)
    return any(home_of(each) == "transformers.integrations.moe" for each in functions)


def expert_activation(experts: Any, projected: Tensor) -> Tensor:
    return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)


def post_expert_norm(experts: Any, rows: Tensor, ids: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(rows, ids) if experts.has_post_expert_norm else rows


def is_converter(transform: Any) -> bool:
    """Whether a step of a model's conversion mapping changes tensors, as by stacking them, and not only their names."""
    return hasattr(transform, "operations")


def with_first_operation(converter: Any, wrap: Callable[[ConversionOps], ConversionOps]) -> Any:
    """A copy of a converter in which the operation that receives the checkpoint's tensors is wrapped."""
    twin = copy.deepcopy(converter)
    twin.operations = [wrap(twin.operations[0]), *twin.operations[1:]]
    return twin


# What a load of another tool's checkpoint needs, in order to fill some parameters itself.


class CheckpointNames:
    """Applies a model's conversion mapping to the names in a checkpoint, as a load would."""

    load_order = staticmethod(dot_natural_key)

    def __init__(self, model: Any, key_mapping: dict[str, str] | None = None) -> None:
        self.model, self.state = model, model.state_dict()
        conversions = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [each for each in conversions if not is_converter(each)]
        self._converters = [each for each in conversions if is_converter(each)]
        self._by_pattern = {pattern: each for each in self._converters for pattern in each.source_patterns}

    def find(self, stored: str) -> tuple[str, str | None]:
        """The model's key for a stored tensor, and the pattern by which a converter claims it, if one does."""
        prefix = self.model.base_model_prefix
        key, pattern = rename_source_key(stored, self._renamings, self._converters, prefix, self.state)
        return (stored, None) if key not in self.state and stored in self.state else (key, pattern)

    def with_model_prefix(self, key: str) -> str:
        """The key with or without the base model's name, whichever the model has."""
        return rename_source_key(key, [], [], self.model.base_model_prefix, self.state)[0]

    def patterns_beside(self, pattern: str) -> list[str]:
        """All the source patterns of the converter that has this one."""
        return self._by_pattern[pattern].source_patterns

    def only_transposes(self, pattern: str) -> bool:
        return all(isinstance(each, Transpose) for each in self._by_pattern[pattern].operations)

    def convert(self, key: str, tensors: list[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """Runs the converter that makes `key` on tensors, each with its pattern. It may make other keys as well."""
        converter = copy.deepcopy(self._by_pattern[tensors[0][0]])
        for pattern, tensor in tensors:
            converter.add_tensor(key, key, pattern, tensor.clone)
        results = converter.convert(key, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}


_SKIPPED = "ipex_lowbit_skipped"


class _Skipping(WeightRenaming):
    stored: Collection[str]

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return _SKIPPED if source_key in self.stored else source_key, None


def load_without(model: Any, keys: Collection[str], stored: Collection[str]) -> Any:
    """Has the coming load pass over some of the model's keys and some stored tensors, and report neither.

    The result must come first in the load's conversion mapping. Call this after `after_tensors_load`.
    """

    def state_dict(*args: Any, **kwargs: Any) -> dict[str, Tensor]:
        return {key: each for key, each in type(model).state_dict(model, *args, **kwargs).items() if key not in keys}

    def intercept(report: Any) -> None:
        del model.state_dict
        report.unexpected_keys = {key for key in report.unexpected_keys if _SKIPPED not in key}
        following(report)

    following, model.mark_tied_weights_as_initialized = model.mark_tied_weights_as_initialized, intercept
    model.state_dict = state_dict
    skipping = _Skipping(_SKIPPED, _SKIPPED)
    skipping.stored = stored
    return skipping


def worth_reporting(model: Any, keys: Iterable[str], are_missing: bool = False) -> set[str]:
    """The surplus or missing keys that the model's class does not declare harmless."""
    report = SimpleNamespace(missing_keys=set(keys), unexpected_keys=set(keys))
    model._adjust_missing_and_unexpected_keys(report)
    return report.missing_keys if are_missing else report.unexpected_keys


def drop_tie(model: Any, key: str) -> None:
    """Makes a parameter that the model would tie to another one of its own."""
    del model.all_tied_weights_keys[key]
    if not model.all_tied_weights_keys and not model.config.is_encoder_decoder:
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False


def device_of(device_map: dict[str, Any] | None, key: str) -> Any:
    return get_device(device_map, key, valid_torch_device=True)
