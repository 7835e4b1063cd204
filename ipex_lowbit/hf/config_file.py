"""Reads a folder's JSON files, and refuses damaged or absurd ones before transformers acts on them."""

import codecs
import functools
import json
import math
import os
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from ..errors import CheckpointError
from .limits import MAX_EXPERTS, MAX_HEADS, MAX_LABELS, MAX_LAYERS, MAX_POSITIONS, MAX_VOCABULARY

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 16 << 20, 1 << 19, 32
MAX_INDEX_BYTES, MAX_INDEX_VALUES = 128 << 20, 1 << 20

# These are the allowed ranges of numbers, by the name of their key at any depth. Some configs write "none" as 0 or -1.
_RANGES = {
    r"num_hidden_layers|n_layers?": (0, MAX_LAYERS),
    r"num_attention_heads|n_heads?": (0, MAX_HEADS),
    r"(\w*_)?layers|num_layer|(n|num)_blocks|depths?": (-math.inf, MAX_LAYERS),
    r"(\w*_)?heads": (-1, MAX_HEADS),
    r"(\w*_)?experts": (-1, MAX_EXPERTS),
    r"num_labels": (0, MAX_LABELS),
    r"vocab_size": (-1, MAX_VOCABULARY),
    r"(original_)?max_position_embeddings|n_positions|max_(source|target)_positions": (-1, MAX_POSITIONS),
    r"(\w*_)?norm_eps(ilon)?": (0, 1),
    r"rope_theta": (1, 1e30),
    r"rope_(parameters|scaling)\.(\w+\.)?(short_|long_)?factor": (1e-3, 1e9),
    r"\w+_softcapping|query_pre_attn_scalar": (0, 1e9),
}
_RANGED = re.compile(rf"(?:^|\.)(?:{'|'.join(f'(?P<_{index}>{each})' for index, each in enumerate(_RANGES))})$")
_TYPES: dict[str, type] = {"model_type": str, "architectures": list, "auto_map": dict, "quantization_config": dict}
_TYPES |= {"is_encoder_decoder": bool, "transformers_weights": str, "fusion_config": dict}
_NAMES_TO_IDS = ("2id", "_to_id")  # The keys of such a map are labels or tokens, and not settings.


def _depth_exceeds(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        parts = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for part in parts for item in part if isinstance(item, dict | list)]
    return bool(level)


def read_json(path: str | os.PathLike[str], allow_bom: bool = True) -> dict[str, Any]:
    """Returns the object in a JSON file. `allow_bom` must be off for a file that transformers will read as well."""
    path = Path(path)
    index = ".index." in path.name
    most_bytes, most_values = (MAX_INDEX_BYTES, MAX_INDEX_VALUES) if index else (MAX_BYTES, MAX_VALUES)
    try:
        if not path.is_file():
            raise ValueError("there is no such file")
        if (size := path.stat().st_size) > most_bytes:
            raise ValueError(f"it is too large, with {size:,} bytes where the limit is {most_bytes:,}")
        data = path.read_bytes()
        if sum(map(data.count, b",[{")) > most_values:
            raise ValueError(f"it holds more than the limit of {most_values:,} values and nested lists")
        if b"\0" in data[:4] and data.strip(b"\0"):
            raise ValueError("it is UTF-16 or UTF-32 text. Save it as UTF-8")
        content = json.loads(data.decode("utf-8-sig"))
        if not isinstance(content, dict):
            raise ValueError(f"it holds {reprlib.repr(content)}, which is not a JSON object")
        if _depth_exceeds(content, MAX_DEPTH):
            raise RecursionError
    except RecursionError:
        raise CheckpointError(f"{path} is damaged: it is nested more than {MAX_DEPTH} levels deep.") from None
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} is missing or damaged: {error}.") from error
    if not allow_bom and data.startswith(codecs.BOM_UTF8):
        raise CheckpointError(
            f"{path} starts with a byte order mark (BOM), which transformers cannot read. Save it as UTF-8 without one."
        )
    return content


def settings(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each plain value in a config and its sub-configs with its dotted name. A list's items share its name."""
    if isinstance(value, list):
        for item in value:
            yield from settings(item, name)
    elif not isinstance(value, dict):
        yield name, value
    elif value.keys() == {"__float__"} and value["__float__"] in ("NaN", "Infinity", "-Infinity"):
        yield name, float(value["__float__"])  # transformers writes non-finite floats in this form.
    elif not name.endswith((*_NAMES_TO_IDS, "id2label", "quantization_config")):
        for key, item in value.items():
            yield from settings(item, f"{name}.{key}"[-200:] if name else key[-200:])


def check_config(config: dict[str, Any], path: object) -> None:
    """Refuses values that no model has. The loader checks the values that must agree with the tensors."""

    def refusal(name: str, value: Any, cause: str) -> CheckpointError:
        return CheckpointError(f"{path}: {name} is {reprlib.repr(value)}, which {cause}.")

    for name, kind in _TYPES.items():
        if config.get(name) is not None and not isinstance(config[name], kind):
            raise refusal(name, config[name], f"is not a {kind.__name__}")
    if config.get("num_hidden_layers") == 0:
        raise refusal("num_hidden_layers", 0, "leaves no model")
    ranged = functools.cache(_RANGED.search)
    for name, value in settings(config):
        if isinstance(value, float) and math.isnan(value):
            raise refusal(name, value, "is not a number")
        if isinstance(value, int | float) and (found := ranged(name)):
            least, most = list(_RANGES.values())[int(str(found.lastgroup)[1:])]
            if not least <= value <= most:
                raise refusal(name, value, f"is below {least:,}" if value < least else f"is above the limit, {most:,}")


def read_config(folder: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns a folder's config.json, validated. It need not describe a transformers model."""
    config = read_json(path := Path(folder, "config.json"))
    check_config(config, path)
    return config


def read_generation_config(path: Path, allow_bom: bool = True) -> GenerationConfig:
    """Reads and validates a generation config.

    transformers would ignore a file that it cannot parse, and so lose the tokens that end an answer.
    """
    content = read_json(path, allow_bom)
    for name, value in settings(content):
        if value != value or (name.endswith("_token_id") and value is not None and type(value) is not int):
            raise CheckpointError(f"{path}: {name} is {reprlib.repr(value)}, which is not a valid value.")
    try:
        return GenerationConfig.from_dict(content)
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is damaged: {error}") from error


def read_index(path: Path, allow_bom: bool = True) -> list[Path]:
    """Returns the files that the index of a sharded checkpoint names."""
    weight_map = read_json(path, allow_bom).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(type(each) is str for each in weight_map.values()):
        raise CheckpointError(f"{path} is damaged: its weight_map does not map tensors to the names of files.")
    names = sorted(set(weight_map.values()))
    for name in names:
        if os.path.isabs(name) or ".." in Path(name).parts:
            raise CheckpointError(f"{path} is damaged: its weight_map names {name!r}, which is outside the folder.")
    return [path.parent / name for name in names]
