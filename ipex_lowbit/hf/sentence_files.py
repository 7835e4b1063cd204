"""The files with which sentence-transformers wraps a model: its list of modules, their folders and its settings."""

import glob
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from ..errors import CheckpointError
from .folder import find_file

_SETTINGS = ("modules.json", "config_sentence_transformers.json", "sentence_*_config.json", "router_config.json")


@dataclass(frozen=True)
class SentenceFiles:
    source: Path
    modules: list[tuple[Path, str]]  # Each one's folder, and the name of its class.

    @property
    def folders(self) -> list[str]:
        return [folder.as_posix() for folder, _ in self.modules if folder.parts]

    @property
    def pools(self) -> bool:
        """A model with a pooling module runs without the head that its config.json may name."""
        return any(kind == "Pooling" for _, kind in self.modules)

    def copy_to(self, target: Path) -> None:
        for path in (path for pattern in _SETTINGS for path in self.source.glob(pattern)):
            shutil.copyfile(path, target / path.name)
        for name in self.folders:
            if (self.source / name).is_dir():  # A module without settings, such as Normalize, may have no folder.
                shutil.copytree(self.source / name, target / name, copy_function=shutil.copyfile, dirs_exist_ok=True)


def find_sentence_files(name: str) -> SentenceFiles | None:
    """Returns a model's sentence-transformers files, or None if it has no modules.json.

    The files of a model on the Hub are downloaded.
    """
    if (path := find_file(name, "modules.json", {})) is None:
        return None
    try:
        modules = [(Path(module["path"]), str(module["type"])) for module in json.loads(path.read_bytes())]
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is not a list of modules, each with a path and a type: {error!r}") from error
    for folder, _ in modules:
        if folder.is_absolute() or ".." in folder.parts:
            raise CheckpointError(f"{path} names the folder {folder}, which is outside the model's.")
    files = SentenceFiles(path.parent, [(folder, kind.rpartition(".")[2]) for folder, kind in modules])
    if os.path.isdir(name):
        return files
    patterns = [*_SETTINGS, *(f"{glob.escape(folder)}/*" for folder in files.folders)]
    return SentenceFiles(Path(snapshot_download(name, allow_patterns=patterns)), files.modules)
