"""transformers' Auto classes, with the low-bit options."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
import transformers
from torch import nn

from ..backends.xpu import require_device
from ..errors import CheckpointError
from ..formats import get_format
from ..quantize.calibration import needs_float_model
from ..quantize.config import OPTIONS, LowBitConfig
from ..quantize.packing import check_kv_cache
from ..transformers_internals import default_rank_device
from .arguments import HUB_ARGUMENTS, default_dtype, drop_legacy_arguments, names_a_gpu
from .checkpoint import intact_folder, saved_config
from .conversion import finish
from .distributed import load_then_shard, requested_config
from .drafts import plan_load
from .dry_run import dry_run
from .folder import ModelFolder, open_folder
from .foreign import foreign_quantization, foreign_refusal, refuse_packed_tensors, transformers_reads
from .foreign.methods import (
    has_reader,
    quantization_settings,
    reader_for,
    refuse_adapter_of_quantized_base,
    refuse_if_all_float,
    unusual_weights_file,
)
from .foreign_load import Request
from .foreign_quantizer import loading_arguments
from .in_place import convert_in_place
from .quantizer import register_with

AUTO = "auto"  # As `load_in_low_bit`, this keeps what a checkpoint holds, and makes a float one sym_int4.
_CHANGEABLE_AT_LOAD = ("kv_cache", "optimize_llm", "cpu_embedding")


def take_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Removes the low-bit options that were given from `arguments`, and returns them by `LowBitConfig`'s names.

    The format "auto" is not among them.
    """
    options = {name: arguments.pop(name) for name in OPTIONS if name in arguments}
    spellings = [options.pop("low_bit", None), arguments.pop("load_in_low_bit", None)]
    spellings += [
        name
        for flag, name in (("load_in_4bit", "sym_int4"), ("load_in_8bit", "sym_int8"))
        if arguments.pop(flag, False)
    ]
    if formats := {get_format(name).name for name in spellings if name not in (None, AUTO)}:
        if len(formats) > 1:
            raise ValueError(
                f"load_in_low_bit and load_in_4bit conflict: they ask for {' and '.join(sorted(formats))}."
            )
        options["low_bit"] = formats.pop()
    if "optimize_model" in arguments:
        options["optimize_llm"] = arguments.pop("optimize_model")
    if isinstance(given := arguments.get("quantization_config"), LowBitConfig):
        defaults = LowBitConfig()
        changed = {
            name: getattr(given, name)
            for name in OPTIONS
            if name == "low_bit" or getattr(given, name) != getattr(defaults, name)
        }
        if twice := [name for name in options if name in changed and options[name] != changed[name]]:
            raise ValueError(f"{twice[0]} is given both as an argument and in quantization_config, and they conflict.")
        options |= changed
        del arguments["quantization_config"]
    elif given is not None and options:
        raise ValueError(f"The low-bit options cannot be combined with a {type(given).__name__}.")
    return {name: value for name, value in options.items() if value is not None or name == "low_bit"}


def _width_asked_for(arguments: dict[str, Any]) -> int | None:
    """Returns the bits of `load_in_4bit` or `load_in_8bit`, unless a format is named as well."""
    if any(arguments.get(name) not in (None, AUTO) for name in ("low_bit", "load_in_low_bit")):
        return None
    return 4 if arguments.get("load_in_4bit") else 8 if arguments.get("load_in_8bit") else None


def _devices(arguments: dict[str, Any]) -> list[Any]:
    device_map = default_rank_device() if requested_config(arguments) else arguments.get("device_map")
    return list(device_map.values()) if isinstance(device_map, dict) else [device_map]


def _changed_at_load(saved: LowBitConfig, options: dict[str, Any]) -> LowBitConfig:
    config = saved.replace(**options)
    for name in options.keys() - _CHANGEABLE_AT_LOAD:
        if getattr(config, name) != getattr(saved, name):
            label = "load_in_low_bit" if name == "low_bit" else name
            raise CheckpointError(
                f"The checkpoint was saved with {label}={getattr(saved, name)!r}, which conflicts with "
                f"{getattr(config, name)!r}. Leave the option out, or convert the original model."
            )
    return config


class _AutoClass:
    stock: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        cls.stock = getattr(transformers, cls.__name__)

    def __init__(self) -> None:
        raise TypeError(f"Use {type(self).__name__}.from_pretrained(name) to make a model.")

    @classmethod
    def from_config(cls, config: Any, **kwargs: Any) -> Any:
        """Returns a stock model with fresh weights."""
        return cls.stock.from_config(config, **kwargs)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes transformers' arguments, `load_in_low_bit` or `load_in_4bit`, and the options of `optimize_model`."""
        return cls._load(pretrained_model_name_or_path, args, kwargs, must_be_packed=False)

    @classmethod
    def load_low_bit(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Opens a folder that `save_low_bit` wrote."""
        return cls._load(pretrained_model_name_or_path, args, kwargs, must_be_packed=True)

    @classmethod
    def _load(cls, name: Any, args: tuple[Any, ...], kwargs: dict[str, Any], must_be_packed: bool) -> Any:
        name, kwargs = intact_folder(name), drop_legacy_arguments(kwargs)
        is_auto, bits = AUTO in (kwargs.get("load_in_low_bit"), kwargs.get("low_bit")), _width_asked_for(kwargs)
        calibration, options = kwargs.pop("calibration", None), take_options(kwargs)
        devices = _devices(kwargs)
        for device in devices:
            require_device(device)
        if kwargs.get("gguf_file") is not None or _is_gguf_path(name):
            if must_be_packed:
                raise CheckpointError("load_low_bit opens a folder that save_low_bit wrote. Use from_gguf for GGUF.")
            return cls._load_gguf(name, args, kwargs | {"calibration": calibration}, options, is_auto, bits)
        folder = open_folder(name, {key: kwargs[key] for key in HUB_ARGUMENTS if key in kwargs})
        saved, foreign = saved_config(folder.config), foreign_quantization(folder.config)
        if saved or options or is_auto:
            kwargs.setdefault("use_kernels", False)  # Kernels from the Hub would replace forwards that we fuse.
        if saved:
            if calibration is not None:
                raise CheckpointError("The checkpoint is quantized already, and calibration needs the float weights.")
            if saved.low_bit and get_format(saved.low_bit).code_bits == bits:
                del options["low_bit"]
            config = _changed_at_load(saved, options)
            loaded = cls._load_checked(folder, args, kwargs, is_float=False)
            if config != saved:
                model = _model_in(loaded)
                check_kv_cache(model, config)
                register_with(model, config)
                finish(model, config)
            return loaded
        stays_stock = not options and not is_auto and calibration is None and not must_be_packed
        if not stays_stock and kwargs.get("dtype") is None and kwargs.get("torch_dtype") is None:
            kwargs["dtype"] = default_dtype(devices)
        if (
            not (stays_stock or must_be_packed)
            and (settings := quantization_settings(folder, kwargs.get("variant"))) is not None
        ):
            load = partial(cls._load_foreign, folder, settings, args, options=options, bits=bits)
            return load_then_shard(load, kwargs | {"calibration": calibration})
        if foreign is not None and not (stays_stock and transformers_reads(foreign)):
            if has_reader(foreign):
                raise CheckpointError(
                    f"{name} is quantized with {foreign['quant_method']}. Open it with "
                    "from_pretrained(..., load_in_low_bit='auto')."
                )
            raise foreign_refusal(name, foreign)
        if must_be_packed:
            raise CheckpointError(
                f"{name} is not a low-bit checkpoint. Use from_pretrained(..., load_in_low_bit=...) for float weights."
            )
        if stays_stock:
            return cls._load_checked(folder, args, kwargs, is_float=foreign is None)

        refuse_adapter_of_quantized_base(folder)
        config = LowBitConfig(options.pop("low_bit", "sym_int4" if is_auto else None), **options)
        load = partial(cls._load_float, folder, args, config=config, calibration=calibration)
        return load(kwargs) if calibration is None and not config.has_rotated_format else load_then_shard(load, kwargs)

    @classmethod
    def _load_float(
        cls, folder: ModelFolder, args: tuple[Any, ...], kwargs: dict[str, Any], config: LowBitConfig, calibration: Any
    ) -> Any:
        """Converts a float checkpoint, tensor by tensor unless calibration has to run the whole float model."""

        def load(config: LowBitConfig, **changes: Any) -> Any:
            return cls._load_checked(folder, args, kwargs | {"quantization_config": config} | changes, is_float=True)

        is_rotated = config.has_rotated_format
        if calibration is not None and (not is_rotated or any(map(needs_float_model, config.formats))):
            loaded = cls._load_checked(folder, args, kwargs, is_float=True)
            convert_in_place(_model_in(loaded), config, calibration)
            return loaded
        if is_rotated:
            on_cpu = not names_a_gpu(_devices(kwargs))
            changes: dict[str, Any] = {"output_loading_info": False, **({"dtype": torch.float32} if on_cpu else {})}
            config = plan_load(partial(load, **changes), config, calibration)
        return load(config)

    @classmethod
    def _load_foreign(
        cls,
        folder: ModelFolder,
        settings: dict[str, Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: dict[str, Any],
        bits: int | None,
    ) -> Any:
        reader = reader_for(folder.name, settings)
        refuse_if_all_float(folder, settings, kwargs.get("variant"))
        if kwargs.pop("calibration") is not None or options.get("static_activations"):
            raise CheckpointError("The checkpoint is quantized already, and calibration needs the float weights.")
        low_bit = options.pop("low_bit", None)
        if LowBitConfig(None, **options).has_rotated_format:
            raise CheckpointError("The checkpoint is quantized already, and rot4 and rot3 need the float weights.")
        request = Request(
            reader,
            options=LowBitConfig(None if bits else low_bit, **options),
            bits=bits,
            saved_config={name: value for name, value in folder.config.items() if name != "quantization_config"},
            ignore_mismatched_sizes=bool(kwargs.get("ignore_mismatched_sizes")),
            key_mapping=kwargs.get("key_mapping"),
        )
        prepare = partial(loading_arguments, folder, request, unusual_weights_file(folder, settings))
        return cls._load_checked(folder, args, kwargs, is_float=False, prepare=prepare)

    @classmethod
    def _load_checked(
        cls,
        folder: ModelFolder,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_float: bool,
        prepare: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> Any:
        """Runs transformers' own load, once the files have passed every check that needs no weights.

        `prepare` makes the arguments for it.
        """
        if kwargs.get("generation_config") is None:
            folder.check_generation_config()
        headers = None if kwargs.get("use_safetensors") is False else folder.headers(kwargs.get("variant"))
        predicted_failure = None
        if folder.config_path and kwargs.get("config") is None:
            predicted_failure = dry_run(cls.stock, folder, headers, kwargs, is_float)
        try:
            model, report = cls.stock.from_pretrained(
                folder.name, *args, **prepare(kwargs) | {"output_loading_info": True}
            )
        except Exception as error:
            if predicted_failure and type(error) is predicted_failure[0]:
                raise predicted_failure[1] from error
            raise
        if is_float and report["missing_keys"]:  # This covers files whose tensors could not be listed beforehand.
            refuse_packed_tensors(folder.name, report["unexpected_keys"])
        return (model, report) if kwargs.get("output_loading_info") else model

    @classmethod
    def _load_gguf(
        cls,
        name: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: dict[str, Any],
        is_auto: bool,
        bits: int | None,
    ) -> Any:
        from .gguf import arguments, config, model  # The gguf package is slow to import.

        gguf_file = kwargs.pop("gguf_file", None)
        file = arguments.find_gguf(name if gguf_file else None, gguf_file or name, kwargs)
        stays_stock = not options and not is_auto and gguf_file is not None and kwargs["calibration"] is None
        if stays_stock and (file.architecture not in config.ARCHITECTURES or kwargs.get("quantization_config")):
            del kwargs["calibration"]
            return cls.stock.from_pretrained(name, *args, gguf_file=gguf_file, **kwargs)
        source = model.GgufModel(file)
        if stays_stock:
            return arguments.load_float(source, cls.stock, args, kwargs)
        is_causal = cls.stock is transformers.AutoModelForCausalLM
        if not args and (is_causal or (is_auto and cls.stock is transformers.AutoModel)):
            return load_then_shard(partial(arguments.load_packed, source, cls.stock, options, bits), kwargs)
        if is_auto and "low_bit" not in options:
            raise CheckpointError(
                f"Only AutoModelForCausalLM and AutoModel keep a GGUF file's values. Name a format for {cls.__name__}."
            )
        low_bit = LowBitConfig(options.pop("low_bit", None), **options)

        def convert(kwargs: dict[str, Any]) -> Any:
            loaded = arguments.load_float(source, cls.stock, args, {"use_kernels": False} | kwargs)
            convert_in_place(_model_in(loaded), low_bit)
            return loaded

        return load_then_shard(convert, kwargs)


def _is_gguf_path(name: Any) -> bool:
    return isinstance(name, str | os.PathLike) and str(name).lower().endswith(".gguf") and os.path.isfile(name)


def _model_in(loaded: Any) -> nn.Module:
    """Returns the model from a load's result, which `output_loading_info` makes a pair."""
    return loaded[0] if isinstance(loaded, tuple) else loaded


class AutoModel(_AutoClass): ...


class AutoModelForCausalLM(_AutoClass):
    @classmethod
    def from_gguf(cls, path: Any, **options: Any) -> tuple[Any, Any]:
        """Returns the model and the tokenizer of a GGUF file. `options` are those of `from_pretrained`."""
        from .gguf import arguments, model  # The gguf package is slow to import.

        others = drop_legacy_arguments(options)
        bits, low_bit = _width_asked_for(others), take_options(others)
        source = model.GgufModel(arguments.find_gguf(None, path, others))
        tokenizer = source.tokenizer()  # This comes first, so that a bad tokenizer fails before the weights are read.
        return load_then_shard(partial(arguments.load_packed, source, cls.stock, low_bit, bits), others), tokenizer


class AutoModelForImageTextToText(_AutoClass): ...


class AutoModelForMaskedLM(_AutoClass): ...


class AutoModelForQuestionAnswering(_AutoClass): ...


class AutoModelForSeq2SeqLM(_AutoClass): ...


class AutoModelForSequenceClassification(_AutoClass): ...


class AutoModelForSpeechSeq2Seq(_AutoClass): ...


class AutoModelForTokenClassification(_AutoClass): ...
