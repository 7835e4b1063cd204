"""Writes a checkpoint so that an earlier one in the same folder is whole at every moment."""

import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..config import LowBitConfig
from .internals import saving_every_tensor
from .stored import PREVIOUS

_STAGING = ".ipex_lowbit_saving"
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_CHECKPOINT_SUFFIXES = (".json", ".safetensors", ".py")


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source.resolve(), target)
    except OSError:
        shutil.copy2(source, target)


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _publish(source: Path, folder: Path) -> None:
    """Makes the folder hold the files of `source`, and no other weights."""
    names = {path.name for path in source.iterdir() if path.is_file()}
    for name in names:
        spare = folder / _STAGING / "next"
        spare.unlink(missing_ok=True)
        _link_or_copy(source / name, spare)
        os.replace(spare, folder / name)
    if any(map(_WEIGHT_FILE.fullmatch, names)):
        for path in folder.iterdir():
            if _WEIGHT_FILE.fullmatch(path.name) and path.name not in names:
                path.unlink()


def _retire_previous(folder: Path, restore: bool) -> None:
    if (folder / PREVIOUS).is_dir():
        if restore:
            _publish(folder / PREVIOUS, folder)
        os.replace(folder / PREVIOUS, folder / _STAGING / "retired")
        shutil.rmtree(folder / _STAGING / "retired")


@contextmanager
def replacing(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty folder to write to, and then moves its files into `folder`.

    Several files cannot be swapped in one step. While they are, links to the old ones wait in PREVIOUS, which
    appears and goes in one rename each. An exception puts them back; after a kill, loading finds them there.
    """
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, and a checkpoint needs a folder.")
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    new, old = staging / "new", staging / "old"
    try:
        for each in (new, old):
            each.mkdir(parents=True)
        _retire_previous(folder, restore=True)
        yield new
        for path in new.iterdir():
            if path.is_file():
                _flush(path)
        for path in folder.iterdir():
            if path.is_file() and (path.suffix in _CHECKPOINT_SUFFIXES or (new / path.name).exists()):
                _link_or_copy(path, old / path.name)
        if (old / "config.json").exists():
            os.replace(old, folder / PREVIOUS)
        try:
            _publish(new, folder)
        except BaseException:
            _retire_previous(folder, restore=True)
            raise
        _retire_previous(folder, restore=False)
        for path in new.iterdir():
            if path.is_dir():
                shutil.copytree(path, folder / path.name, dirs_exist_ok=True)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def record_contents(model: nn.Module, config: LowBitConfig) -> None:
    """Lists the packed modules and the ties in the config."""
    config.modules = {}
    holders = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if hasattr(module, "format_name"):
            config.modules.setdefault(str(module.format_name), []).append(name)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner: Any = model.get_submodule(name.rpartition(".")[0])
        packed = name.rpartition(".")[2] == "weight" and hasattr(owner, "tied_with")
        holders[id(owner.tied_with if packed else parameter)].append(name)
    config.tied = [names for names in holders.values() if len(names) > 1]


def _state(model: nn.Module, config: LowBitConfig) -> dict[str, Tensor]:
    """The state dict in host memory, with tied tensors one again where devices had parted them."""
    state = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in model.state_dict().items()}
    for first, *others in (names for names in config.tied if set(names) <= state.keys()):
        state.update({name: state[first] for name in others if torch.equal(state[name], state[first])})
    return state


def write(model: Any, folder: Path, **options: Any) -> None:
    config: LowBitConfig = model.low_bit_config
    if not config.cpu_embedding:  # Which hides a tie for as long as it lasts.
        record_contents(model, config)
    state = _state(model, config)
    if isinstance(model, PreTrainedModel):
        model.hf_quantizer.state_to_save = options.pop("state_dict", None) or state
        try:
            with saving_every_tensor(model):
                type(model).save_pretrained(model, folder, **options)
        finally:
            model.hf_quantizer.state_to_save = None
        return
    if options:
        raise ValueError(f"Only a transformers model takes options when saved, and got {', '.join(options)}.")
    aliases = {name for names in config.tied for name in names[1:]}
    save_file(
        {name: tensor.contiguous() for name, tensor in state.items() if name not in aliases},
        folder / "model.safetensors",
    )
    (folder / "config.json").write_text(json.dumps({"quantization_config": config.to_dict()}, indent=2))


def save(
    model: nn.Module, save_directory: str | os.PathLike[str], is_main_process: bool = True, **options: Any
) -> None:
    """Saves the packed model, with the arguments of `save_pretrained`. An earlier checkpoint survives a failure."""
    if not is_main_process:
        return
    if options.get("push_to_hub"):
        options.setdefault("repo_id", Path(save_directory).name)
    with replacing(save_directory) as staging:
        write(model, staging, **options)
