"""Replaces the files of a checkpoint so that the folder holds a whole one at every moment."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

PREVIOUS = ".ipex_lowbit_previous"  # This folder holds the last whole checkpoint while a save replaces its files.
_LOCK = ".ipex_lowbit_lock"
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


def _unused_path(folder: Path) -> Path:
    """Returns a new path in the staging folder, where Windows may have kept files that an earlier save discarded."""
    return folder / _STAGING / secrets.token_hex(6)


def _discard(path: Path) -> None:
    """Moves a file aside and tries to delete it. Windows lets a mapped file be moved, but not deleted or replaced."""
    os.replace(path, aside := _unused_path(path.parent))
    with contextlib.suppress(PermissionError):
        aside.unlink()


def _put(source: Path, target: Path) -> None:
    if target.exists() and target.samefile(source):
        return  # A file that could not be replaced needs no restoring.
    _link_or_copy(source, spare := _unused_path(target.parent))
    try:
        os.replace(spare, target)
    except PermissionError:
        if not target.is_file():
            raise
        _discard(target)
        os.replace(spare, target)


def _publish(source: Path, folder: Path) -> None:
    """Makes the folder hold the files of `source`, and no other weights."""
    names = {path.name for path in source.iterdir() if path.is_file()}
    for name in names:
        _put(source / name, folder / name)
    if any(map(_WEIGHT_FILE.fullmatch, names)):
        for path in folder.iterdir():
            if _WEIGHT_FILE.fullmatch(path.name) and path.name not in names:
                _discard(path)


def _retire_previous(folder: Path, restore: bool) -> None:
    if (folder / PREVIOUS).is_dir():
        if restore:
            _publish(folder / PREVIOUS, folder)
        os.replace(folder / PREVIOUS, retired := _unused_path(folder))
        shutil.rmtree(retired, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes saves into one folder take turns, across threads and processes. The OS frees a dead process's lock."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / _LOCK):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # On Windows filelock removes the file itself.
                (folder / _LOCK).unlink()


@contextmanager
def replacing(folder: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty folder to write to, and then moves its files into `folder`.

    Several files cannot be swapped in one step. During the swap, links to the old files are kept in PREVIOUS, which is
    created and removed by one rename each. An exception restores the old files; after a kill, loading finds them there.
    """
    folder = Path(folder)
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file, and a checkpoint needs a folder.")
    with _locked(folder), _staged(folder) as new:
        yield new


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    new, old = _unused_path(folder), _unused_path(folder)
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
