"""The `run` command, which starts another Python tool in this process once the quantizer is registered."""

import argparse
import builtins
import importlib
import os
import runpy
import shutil
import sys
import sysconfig
from collections.abc import Callable
from functools import partial
from importlib import machinery, metadata
from pathlib import Path
from types import ModuleType
from typing import NamedTuple


class _Tool(NamedTuple):
    start: Callable[[], object]
    argv: list[str]
    folder: str  # Python would put this first in `sys.path`.


def _run_script(path: str) -> None:
    """Runs a file as `__main__`. runpy would put the absolute path in `sys.argv`, or a relative one in `__file__`."""
    path = os.path.abspath(path)
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__file__=path, __builtins__=builtins, __loader__=machinery.SourceFileLoader("__main__", path))
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))


def _run_entry_point(entry: metadata.EntryPoint) -> None:
    sys.exit(entry.load()())


def _is_python(path: str) -> bool:
    with open(path, "rb") as file:
        start = file.read(1024)
    # Where the interpreter's path is long, pip writes a shell line that starts it.
    is_python = b"python" in start.partition(b"\n")[0] or start.startswith(b"#!/bin/sh\n'''exec'")
    return path.lower().endswith(".py") or (start.startswith(b"#!") and is_python)


def _find(name: str, arguments: list[str]) -> _Tool:
    if name.startswith("-m"):
        module, *arguments = [name[2:], *arguments] if name[2:] else arguments or [""]
        if not module:
            raise ValueError("-m needs the name of a module")
        start = partial(runpy.run_module, module, run_name="__main__", alter_sys=True)
        return _Tool(start, ["-m", *arguments], os.getcwd())
    for entry in metadata.entry_points(group="console_scripts", name=name):
        script = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
        script = script or os.path.join(sysconfig.get_path("scripts"), name)
        return _Tool(partial(_run_entry_point, entry), [script, *arguments], os.path.dirname(script))
    if (path := name if os.path.isfile(name) else shutil.which(name)) is None:
        raise ValueError(f"{name!r} is not a file, a command of an installed Python package, or a script on PATH")
    with open(path, "rb") as file:
        is_plain_text = (head := file.read(1024))[:2] != b"#!" and b"\0" not in head
    if not (_is_python(path) or (os.path.isfile(name) and is_plain_text)):
        raise ValueError(f"{path} is not a Python script, so the package cannot be imported into it")
    return _Tool(partial(_run_script, path), [path, *arguments], os.path.dirname(os.path.realpath(path)))


def _refuse(error: Exception) -> int:
    print(f"ipex-lowbit: error: {error}", file=sys.stderr)
    return 1


def run(args: argparse.Namespace) -> int:
    try:
        tool = _find(args.tool[0], args.tool[1:])
    except (OSError, ValueError) as error:
        return _refuse(error)
    importlib.import_module("ipex_lowbit").LowBitConfig  # noqa: B018 (this completes the package's import)
    sys.argv = tool.argv
    if not sys.flags.safe_path:
        sys.path[0] = tool.folder
    try:
        tool.start()
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        if frames is None and isinstance(error, ImportError):  # runpy has not found the module.
            return _refuse(error)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0
