"""`doctor`: versions, devices, and the self-test of every fast path."""

import argparse
import contextlib
import os
import platform
import re
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import psutil
import torch

from ..backends import name_for, verification, xpu
from ..backends.cpu import library, self_test
from ..backends.torch import extension
from ..backends.xpu.graph import why_no_graphs
from ..errors import FallbackWarning
from ..measure.checkup import benchmark, run_gpu_paths
from ..models import Norm
from ..version import __version__
from .privacy import anonymous

Rows = Iterator[tuple[str, str]]
_FAILED, _TITLE, _LABEL_WIDTH = "FAILED: ", "ipex-lowbit doctor report", 28
# A device's other properties include its serial number.
_PROPERTIES = ("name", "platform_name", "driver_version", "version", "gpu_eu_count", "major", "minor", "total_memory")


def _versions() -> Rows:
    yield "ipex-lowbit", __version__
    yield "python", f"{platform.python_version()} on {platform.system()} {platform.release()} {platform.machine()}"
    for name in ("torch", "transformers", "accelerate"):
        yield name, metadata.version(name)
    makers = ", ".join(metadata.packages_distributions().get("triton", ()))
    yield "triton", anonymous(xpu.why_no_triton() or "") or f"{__import__('triton').__version__} from {makers}"
    version = extension.installed_version()
    yield (
        extension.DISTRIBUTION,
        f"{version}, {'in use' if extension.functional() else 'not usable with this torch'}"
        if version
        else "not installed (optional)",
    )
    yield from ((name, anonymous(value)) for name, value in os.environ.items() if name.startswith("IPEX_LOWBIT_"))


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor()


def _failure(problem: object) -> str:
    return _FAILED + anonymous(" ".join(str(problem).split())) if problem else "ok"


def _cpu() -> Rows:
    yield "cpu", f"{_processor()}, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    yield "cpu back end", f"{name_for(torch.device('cpu'))}, {torch.get_num_threads()} threads"
    try:
        for name, core in library.cores().items():
            yield f"cpu: {name} kernels", _failure(self_test.failure(core))
    except OSError as error:
        yield "cpu: native core", _failure(f"{error}; install a C++17 compiler and reinstall")
    try:
        xpu.require_device("xpu")
    except ValueError as error:
        yield "xpu", str(error)


def _devices() -> list[torch.device]:
    counts = {
        kind: getattr(torch, kind).is_available() and getattr(torch, kind).device_count() for kind in ("xpu", "cuda")
    }
    return [torch.device("cpu"), *(torch.device(kind, index) for kind in counts for index in range(counts[kind]))]


def _self_tests(device: torch.device) -> Rows:
    if xpu.serves(device):
        properties = getattr(torch, device.type).get_device_properties(device.index)
        named = ((name, getattr(properties, name, None)) for name in _PROPERTIES)
        yield str(device), ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in named if value is not None)
    x = verification.sample(1, 2, 2, 64).to(device, torch.float32 if device.type == "cpu" else torch.float16)
    extension.normalize(Norm("rms", x[0, 0, 0]), x[0])
    extension.normalize(Norm("layer", x[0, 0, 0], x[0, 0, 1]), x[0])
    extension.rotate(x, x, x[:, :, 0], x[:, :, 1])
    if xpu.serves(device):
        run_gpu_paths(device)
        yield from ((f"{device} note", anonymous(note)) for note in xpu.notes(device))
        if reason := why_no_graphs(device):
            yield f"{device} note", anonymous(f"decoding is not replayed as a graph: {reason}")


def _guarded(subject: str, rows: Rows) -> Rows:
    """A broken installation is what the doctor is for, so one check's error does not end the others."""
    try:
        yield from rows
    except Exception as error:
        yield subject, _failure(f"{type(error).__name__}: {error}")


def _rows(with_benchmark: bool) -> Rows:
    yield from _guarded("versions", _versions())
    yield from _guarded("cpu", _cpu())
    for device in _devices():
        yield from _guarded(f"{device}: self-tests", _self_tests(device))
        verdicts = [(path, problem) for (path, where), problem in verification.verdicts.items() if where == device]
        yield from ((f"{device}: {path}", _failure(problem)) for path, problem in verdicts)
    for device in _devices() if with_benchmark else ():
        rows = ((f"{device} {label}", anonymous(text)) for label, text in benchmark(device))
        yield from _guarded(f"{device} benchmark", rows)


def _is_replaceable(path: Path) -> bool:
    if not path.is_file():
        return True
    with path.open("rb") as file:
        return _TITLE.encode().startswith(file.read(len(_TITLE)))


def doctor(args: argparse.Namespace) -> int:
    if args.report and not _is_replaceable(args.report):
        raise ValueError(f"{args.report} exists and is no earlier report. Name another file.")
    has_failed = False
    # Each line is written at once, so that a driver that ends the process leaves a report of all before it.
    with open(args.report or os.devnull, "w", encoding="utf-8") as report, warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        print(_TITLE, file=report)
        for label, text in _rows(with_benchmark=bool(args.report)):
            has_failed |= text.startswith(_FAILED)
            for file in (report, None):
                print(f"{label:<{_LABEL_WIDTH}}  {text}", file=file, flush=True)
    if args.report:
        print(f"The report is in {args.report}.")
    return int(has_failed)
