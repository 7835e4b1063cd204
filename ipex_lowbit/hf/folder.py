"""Reads and checks the JSON files and tensor headers of a local or Hub model, before transformers reads them."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from ..errors import CheckpointError
from .config_file import check_config, read_generation_config, read_index, read_json

Headers = dict[str, tuple[str, tuple[int, ...]]]  # This maps each tensor's name to its dtype and shape.


def find_file(name: Any, file: str, hub: dict[str, Any]) -> Path | None:
    """Returns the path of a model's file, or None. A failure to reach the Hub is left for transformers to report."""
    if os.path.isdir(name):
        path = Path(name, hub.get("subfolder") or "", file)
        return path if path.exists() else None
    with contextlib.suppress(OSError, ValueError):
        if not os.path.exists(name) and (cached := cached_file(name, file, **hub)):
            return Path(cached)
    return None


@dataclass(frozen=True)
class ModelFolder:
    name: Any
    hub: dict[str, Any]  # These arguments say where to look on the Hub.
    config: dict[str, Any]
    config_path: Path | None  # This is None where there is no config.json, as in an adapter's folder.

    def check_generation_config(self) -> None:
        if self.config_path and (path := find_file(self.name, "generation_config.json", self.hub)):
            read_generation_config(path, allow_bom=False)

    def headers(self, variant: str | None) -> Headers | None:
        """Returns the tensors' headers, or None unless the weights are safetensors files that are on disk already."""
        if self.config_path is None or "transformers_weights" in self.config:
            return None
        folder, tag = self.config_path.parent, f".{variant}" if variant else ""
        files = [folder / f"model{tag}.safetensors"]
        for index in (f"model.safetensors.index{tag}.json", f"pytorch_model.bin.index{tag}.json"):
            if not files[0].exists() and (folder / index).exists():
                files = read_index(folder / index, allow_bom=False)
                if not isinstance(read_json(folder / index).get("metadata"), dict):
                    raise CheckpointError(f"{folder / index} is damaged: it has no metadata, which transformers needs.")
                if os.path.isdir(self.name) and (absent := [file for file in files if not file.is_file()]):
                    raise CheckpointError(f"{absent[0]} is missing, truncated or damaged: {index} names it.")
                break
        if not all(file.suffix == ".safetensors" and file.is_file() for file in files):
            return None
        headers: Headers = {}
        for file in files:
            try:
                with safe_open(file, "pt") as opened:
                    parts = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118 (not a dict)
                    headers |= {key: (part.get_dtype(), tuple(part.get_shape())) for key, part in parts.items()}
            except (OSError, SafetensorError) as error:
                raise CheckpointError(f"{file} is missing, truncated or damaged: {error}") from error
        return headers


def open_folder(name: Any, hub: dict[str, Any]) -> ModelFolder:
    if path := find_file(name, "config.json", hub):
        check_config(content := read_json(path, allow_bom=False), path)
        if "configuration_files" not in content:
            return ModelFolder(name, hub, content, path)
    try:  # transformers follows a pointer to another config file, and explains a name that it cannot find.
        config = transformers.PreTrainedConfig.get_config_dict(name, **hub)[0] or {}
    except (AttributeError, TypeError) as error:
        raise CheckpointError(f"{path or name}: configuration_files is damaged: {error}") from error
    check_config(config, path or name)
    return ModelFolder(name, hub, config, path)
