"""Loads the model that a command's arguments name."""

import argparse
import os
from typing import Any

import torch
import transformers

from ..backends.xpu import require_device
from ..hf import auto
from ..hf.adapter import add_adapter, check_adapter
from ..hf.checkpoint import intact_folder, saved_config
from ..hf.folder import open_folder
from ..hf.foreign.methods import quantization_settings
from ..transformers_internals import class_made_by

# The class that builds the architecture that the model was saved from is used, or else the first that knows its type.
_AUTO_CLASSES: list[Any] = [
    auto.AutoModelForImageTextToText,
    auto.AutoModelForCausalLM,
    auto.AutoModelForSeq2SeqLM,
    auto.AutoModelForSpeechSeq2Seq,
    auto.AutoModelForMaskedLM,
    auto.AutoModelForSequenceClassification,
    auto.AutoModelForTokenClassification,
    auto.AutoModelForQuestionAnswering,
    auto.AutoModel,
]
_WRITE_TEXT = (auto.AutoModelForImageTextToText, auto.AutoModelForCausalLM, auto.AutoModelForSeq2SeqLM)


def is_gguf(args: argparse.Namespace) -> bool:
    return args.model.lower().endswith(".gguf") and not os.path.isdir(args.model)


def _config(args: argparse.Namespace) -> dict[str, Any]:
    is_path = args.model.startswith((".", "/", "~")) or args.model.count("/") > 1 or "\\" in args.model
    if is_path and not os.path.exists(args.model):
        raise ValueError(f"no such model: there is no folder {args.model}")
    config = open_folder(intact_folder(args.model), {}).config
    if not config:
        raise ValueError(f"{args.model} holds no model: it has no config.json")
    return config


def is_ours(args: argparse.Namespace) -> bool:
    """Returns whether the model is a checkpoint that this package has saved."""
    return not is_gguf(args) and saved_config(_config(args)) is not None


def is_float(args: argparse.Namespace) -> bool:
    return not (is_gguf(args) or is_ours(args)) and quantization_settings(open_folder(args.model, {})) is None


def options_from(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the arguments for `from_pretrained`."""
    if not is_gguf(args):
        _config(args)  # This explains a name that is no model.
    if args.adapter is not None:
        check_adapter(args.adapter)
    dtype = {"dtype": getattr(torch, args.dtype)} if args.dtype else {}
    return {"load_in_low_bit": args.low_bit or auto.AUTO, "kv_cache": args.kv_cache, **dtype, **placement(args)}


def threads_of(args: argparse.Namespace) -> int:
    return args.threads or torch.get_num_threads()


def placement(args: argparse.Namespace) -> dict[str, Any]:
    device = getattr(args, "device", "cpu")
    require_device(device)
    kind = device.partition(":")[0]
    if kind not in ("cpu", "xpu", "cuda") or (kind == "cuda" and not torch.cuda.is_available()):
        raise ValueError(f"the device {device!r} is not available")
    return {"trust_remote_code": args.trust_remote_code} | ({} if kind == "cpu" else {"device_map": device})


def auto_class(args: argparse.Namespace) -> Any:
    config = _config(args)
    if remote := [
        kind for kind in _AUTO_CLASSES if kind.__name__ in (config.get("auto_map") or {}) and args.trust_remote_code
    ]:
        return remote[0]
    made = {kind: class_made_by(kind.stock, config.get("model_type")) for kind in _AUTO_CLASSES}
    exact = [kind for kind, name in made.items() if name in (config.get("architectures") or ())]
    return next(iter(exact or [kind for kind, name in made.items() if name]), auto.AutoModel)


def load_processor(args: argparse.Namespace) -> Any:
    """Returns the model's processor if it has one, and otherwise its tokenizer."""
    _config(args)  # This validates config.json, which transformers reads here too.
    return transformers.AutoProcessor.from_pretrained(args.model, trust_remote_code=args.trust_remote_code)


def load(args: argparse.Namespace, kind: Any = None, **extra: Any) -> tuple[Any, Any]:
    """Returns the model and its processor. `kind` is an Auto class to use in place of the one the config suggests."""
    torch.set_num_threads(threads_of(args))
    options = options_from(args) | extra
    if not is_gguf(args):
        kind = kind or auto_class(args)
        if args.encoders_in_8_bits and args.low_bit is None and kind not in _WRITE_TEXT and is_float(args):
            options["load_in_low_bit"] = "sym_int8"  # Four bits hurt speech models and embedders.
        model, processor = kind.from_pretrained(args.model, **options), load_processor(args)
    elif extra:
        raise ValueError("calibration needs a float model, not a GGUF file")
    else:
        model, processor = auto.AutoModelForCausalLM.from_gguf(args.model, **options)
    if args.adapter is not None:
        add_adapter(model, args.adapter)
    return model, processor
