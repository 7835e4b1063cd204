"""Adds a PEFT LoRA to a model, and refuses one that would load only in part."""

import os
from importlib import util
from typing import Any

from safetensors import SafetensorError

from .config_file import read_json
from .folder import find_file
from .logs import only_errors_logged


def check_adapter(name: str) -> None:
    """Makes the checks that need no model, so that they can come before a long load."""
    if util.find_spec("peft") is None:
        raise ImportError("An adapter needs PEFT: pip install peft")
    if (path := find_file(name, "adapter_config.json", {})) is None:
        if os.path.isdir(name):
            raise ValueError(f"{name} holds no adapter: it has no adapter_config.json")
        raise ValueError(f"no such adapter: {name!r} is neither a folder here nor an adapter on huggingface.co")
    if (kind := read_json(path).get("peft_type")) != "LORA":
        raise ValueError(f"the adapter {name} is not a LoRA: its peft_type is {kind!r}")


def add_adapter(model: Any, name: str) -> None:
    """Loads a LoRA into the model, unmerged. The model keeps its class, and is of no use after an error."""
    check_adapter(name)
    try:
        with only_errors_logged():  # The error below says what transformers' table of tensors would.
            report = model.load_adapter(name, ignore_mismatched_sizes=True)
    except (OSError, SafetensorError) as error:
        raise ValueError(f"cannot read the adapter {name}: {error}") from None
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"the adapter {name} does not fit this model: {error}") from None
    problems = [
        *(f"{key} is {list(got)}, not {list(wanted)}" for key, got, wanted in sorted(report.mismatched_keys)),
        *(f"the model has no place for {key}" for key in sorted(report.unexpected_keys)),
        *(f"it lacks {key}" for key in sorted(report.missing_keys)),
    ]
    if problems:
        more = f" (and {len(problems) - 1} more)" if problems[1:] else ""
        raise ValueError(f"the adapter {name} does not fit this model: {problems[0]}{more}")
