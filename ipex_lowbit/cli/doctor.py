"""`doctor`: versions, devices, and the self-test of every fast path."""

import argparse
import platform
import warnings
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import torch

from ..backends import name_for, verification, xpu
from ..backends.cpu import library, self_test
from ..backends.torch import extension
from ..backends.xpu.linear import layout_for, lookup_works
from ..backends.xpu.runner import cache_kernels_work
from ..errors import FallbackWarning
from ..formats import FORMATS
from ..models import Norm
from ..state.codecs import CODECS
from ..version import __version__

_FAILED = "FAILED: "


def add_commands(commands: Any) -> None:
    commands.add_parser("doctor", help="show versions and devices, and run the self-tests").set_defaults(run=doctor)


def _versions() -> Iterator[tuple[str, str]]:
    yield "ipex-lowbit", __version__
    yield "python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for name in ("torch", "transformers", "accelerate"):
        yield name, metadata.version(name)
    yield "triton", xpu.why_no_triton() or __import__("triton").__version__
    version = extension.installed_version()
    yield (
        extension.DISTRIBUTION,
        f"{version}, {'in use' if extension.functional() else 'not usable with this torch'}"
        if version
        else "not installed (optional)",
    )


def _cpu() -> Iterator[tuple[str, str]]:
    yield "cpu back end", f"{name_for(torch.device('cpu'))}, {torch.get_num_threads()} threads"
    try:
        for name, core in library.cores().items():
            problem = self_test.failure(core)
            yield f"cpu: {name} kernels", _FAILED + problem if problem else "ok"
    except OSError as error:
        yield "cpu: native core", f"{_FAILED}{error}; install a C++17 compiler and reinstall"


def _devices() -> Iterator[tuple[str, str]]:
    devices = [torch.device("cpu")]
    for kind in ("xpu", "cuda"):
        runtime = getattr(torch, kind)
        for index in range(runtime.device_count() if runtime.is_available() else 0):
            devices.append(torch.device(kind, index))
            yield str(devices[-1]), runtime.get_device_name(index)
    try:
        xpu.require_device("xpu")
    except ValueError as error:
        yield "xpu", str(error)
    for device in devices:
        x = verification.sample(1, 2, 2, 64).to(device, torch.float32 if device.type == "cpu" else torch.float16)
        extension.normalize(Norm("rms", x[0, 0, 0]), x[0])
        extension.normalize(Norm("layer", x[0, 0, 0], x[0, 0, 1]), x[0])
        extension.rotate(x, x, x[:, :, 0], x[:, :, 1])
        if xpu.serves(device):
            for format in FORMATS.values():
                layout_for(format, device)
                lookup_works(format, device)
            for codec in CODECS.values():
                cache_kernels_work(codec, 64, 4 * codec.quantized, torch.float16, device)
    for (path, device), problem in verification.verdicts.items():
        yield f"{device}: {path}", _FAILED + problem if problem else "ok"


def doctor(args: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        rows = [*_versions(), *_cpu(), *_devices()]
    width = max(len(label) for label, _ in rows)
    print("\n".join(f"{label:<{width}}  {text}" for label, text in rows))
    return int(any(text.startswith(_FAILED) for _, text in rows))
