"""Writes a low-bit checkpoint of an optimized model, or of a transformers model inside it."""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from .. import transformers_internals as internals
from ..fusion.install import has_fused_decoder
from ..nn.packed import HoldsPacked
from ..nn.readonly import ReadOnly
from ..nn.shards import refuse_if_sharded
from ..nn.slots import Slot, named_slots, packed_weights
from ..nn.state import entry_keys, holds_bytes, matrix_from_entries
from ..nn.weight import PackedWeight
from ..quantize.config import LowBitConfig
from .replacing import replacing
from .stored import format_checksum


def record_contents(model: nn.Module, config: LowBitConfig) -> None:
    """Lists the packed weights and the ties in the config, with the lowest format version that holds them."""
    config.modules, holders, state = {}, defaultdict(list), model.state_dict(keep_vars=True)
    weights = dict(packed_weights(model, remove_duplicate=False))
    config.ordered = [name for name, weight in weights.items() if "input_order" in weight.matrix.scales]
    versions = [each.version for each in (*config.formats, *(weight.matrix.format for weight in weights.values()))]
    has_experts = any(weight.stack for weight in weights.values())
    config.format_version = max([3 if config.ordered else 2 if has_experts else 1, *versions])
    for name, weight in weights.items():
        config.modules.setdefault(weight.matrix.format.name, []).append(name)
    for name, tensor in state.items():
        if isinstance(tensor, PackedWeight | nn.Parameter):
            holders[id(tensor.matrix.tie if isinstance(tensor, PackedWeight) else tensor)].append(name)
    tied = [names for names in holders.values() if len(names) > 1]
    # A float cpu_embedding and its head are two tensors for as long as the model is on a device.
    for names in config.tied if config.cpu_embedding else ():
        floats = [state[name] for name in names if name in state and not isinstance(state[name], PackedWeight)]
        is_equal = len(floats) == len(names) and all(torch.equal(each.cpu(), floats[0].cpu()) for each in floats[1:])
        if is_equal and names not in tied:
            tied.append(names)
    config.tied = tied


def _stored_weight(slot: Slot, given: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns a weight's state dict entries as packed bytes or as floats, whichever the module holds now."""
    if "weight" not in given or given["weight"].is_meta:
        raise ValueError("it is missing or offloaded")
    weight = slot.packed
    if holds_bytes(given, slot.weight):
        matrix = matrix_from_entries(given, slot)
    elif weight is None:
        return given
    elif weight.has_values(given["weight"]):
        matrix = weight.matrix
    else:
        raise ValueError("it holds other values than the model. Load it into the model first")
    if weight is None:
        return {"weight": slot.layout.weight(matrix, slot.weight.dtype).plain()}
    return {"weight": matrix.packed(), **{name: scale.clone() for name, scale in matrix.scales.items()}}


def stored_state(model: nn.Module, config: LowBitConfig, state: dict[str, Any] | None = None) -> dict[str, Tensor]:
    """Returns the tensors to save in host memory. Ties that devices had split are joined again."""
    state = dict(model.state_dict() if state is None else state)
    listed = {name for names in config.modules.values() for name in names}
    for name, slot in named_slots(model, remove_duplicate=False):
        if name in listed or isinstance(slot.module, HoldsPacked):
            keys = entry_keys(slot.key(name).removesuffix(slot.leaf), slot.leaf)
            given = {entry: state.pop(key) for entry, key in keys.items() if key in state}
            try:
                state.update({keys[entry]: each for entry, each in _stored_weight(slot, given).items()})
            except ValueError as error:
                raise ValueError(f"Cannot save the state dict's {keys['weight']}: {error}.") from None
    for name, value in state.items():
        if isinstance(value, Tensor):
            state[name] = (value.clone() if isinstance(value, ReadOnly) else value).cpu()
    for first, *others in (names for names in config.tied if set(names) <= state.keys()):
        state.update({name: state[first] for name in others if torch.equal(state[name], state[first])})
    return state


def _refuse_renamed_weights(model: nn.Module) -> None:
    """Refuses adapters, pruning and parametrizations, which move a weight to a name that no loader looks for."""
    if not isinstance(model, PreTrainedModel) or internals.saves_only_adapter(model):
        return
    for name, module in model.named_modules():
        if type(module).__module__.startswith("peft."):
            raise ValueError(
                f"{name} belongs to an adapter, which a low-bit checkpoint cannot hold. Save the adapter with the "
                "PeftModel's save_pretrained, and the model that its unload() returns with save_low_bit."
            )
    for name, (module, leaf) in named_slots(model):
        if isinstance(module, HoldsPacked) and leaf not in {*module._parameters, *module._buffers}:
            raise ValueError(
                f"The weight of {name} is pruned or parametrized, and would not load again. Make that permanent "
                "first, with prune.remove or remove_parametrizations from torch.nn.utils."
            )


def _sort_metadata(path: Path) -> None:
    """Sorts a file's metadata. safetensors writes it in a random order, and equal models should give equal files."""
    with path.open("rb+") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        header["__metadata__"] = dict(sorted(header.get("__metadata__", {}).items()))
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        if len(text) <= size:
            file.seek(8)
            file.write(text.ljust(size))


def write(model: Any, folder: Path, config: LowBitConfig | None = None, **options: Any) -> None:
    """Writes the checkpoint's files. If `model` is only part of an optimized model, `config` is the whole one's."""
    is_part = config is not None
    config = (config or model.low_bit_config).replace()
    if is_part and not has_fused_decoder(model):
        config.kv_cache = None
    record_contents(model, config)
    if isinstance(model, PreTrainedModel):
        state = options.pop("state_dict", None) or None
        if not internals.saves_only_adapter(model):
            state = stored_state(model, config, state)
        type(model).save_pretrained(
            internals.twin_to_save(model, config, state, format_checksum(config)), folder, **options
        )
        for path in folder.glob("*.safetensors"):
            _sort_metadata(path)
        return
    if options:
        raise ValueError(f"Only a transformers model takes options when saved, and got {', '.join(options)}.")
    aliases = {name for names in config.tied for name in names[1:]}
    tensors = {name: each.contiguous() for name, each in stored_state(model, config).items() if name not in aliases}
    save_file(tensors, folder / "model.safetensors", format_checksum(config))
    (folder / "config.json").write_text(json.dumps({"quantization_config": config.to_dict()}, indent=2))


def save(
    model: nn.Module, save_directory: str | os.PathLike[str], is_main_process: bool = True, **options: Any
) -> None:
    """Saves the packed model, with the arguments of `save_pretrained`. An earlier checkpoint survives a failure."""
    refuse_if_sharded(model, "save")
    if not is_main_process:
        return
    _refuse_renamed_weights(model)
    if options.get("push_to_hub"):
        options.setdefault("repo_id", Path(save_directory).name)
    with replacing(save_directory) as staging:
        write(model, staging, **options)
