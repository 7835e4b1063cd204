import os
import sys
from pathlib import Path

import hypothesis
import pytest
import torch

if not (torch.cuda.is_available() or torch.xpu.is_available()):
    os.environ["TRITON_INTERPRET"] = "1"

import simulated_xpu
import tiny

from ipex_lowbit.backends import cpu, verification
from ipex_lowbit.backends.cpu import header, library
from ipex_lowbit.backends.xpu.device import why_no_triton
from ipex_lowbit.cli import main

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", help="run the device tests on this real device (xpu or cuda), not the simulated one")
    parser.addoption("--core", type=Path, help="test this build of the native core")
    parser.addoption("--require-level", help="fail unless the native core runs this level")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::ipex_lowbit.FallbackWarning")  # No silent fallback passes a test.
    library.PATH = config.getoption("--core") or library.PATH
    if (level := config.getoption("--require-level")) and level not in library.cores():
        raise pytest.UsageError(f"This core does not run {level}.")


def pytest_report_header():
    return f"native levels: {', '.join(library.cores())}"


def use_core(monkeypatch, core):
    for module in (library, cpu):
        monkeypatch.setattr(module, "core", lambda: core)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def llama_folder(tmp_path_factory):
    """A tiny float model with its tokenizer."""
    folder = tmp_path_factory.mktemp("model")
    stock = tiny.build("llama-biased")
    stock.lm_head.weight[[0, 1, 2, 4, 100]] = 0  # It never says a special token.
    stock.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def run(capsys):
    """Runs the command line in this process, and returns what it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()

    return run


@pytest.fixture(params=header.LEVELS)
def level(request, monkeypatch):
    """Each instruction set of the native core."""
    if request.param not in library.cores():
        pytest.skip(f"this CPU or build has no {request.param}")
    use_core(monkeypatch, library.cores()[request.param])
    return f"cpu-{request.param}"


@pytest.fixture(params=["native", "torch"])
def backend(request, monkeypatch):
    """The name that `explain` must report."""
    if request.param == "torch":
        use_core(monkeypatch, None)
        return "torch"
    return f"cpu-{list(library.cores())[-1]}"


@pytest.fixture
def simulator(tmp_path_factory, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("the simulator builds a library for Linux")
    with simulated_xpu.running(tmp_path_factory.getbasetemp(), monkeypatch) as counts:
        yield counts


@pytest.fixture
def device(request):
    if real := request.config.getoption("--device"):
        return torch.device(real, 0)
    request.getfixturevalue("simulator")
    return torch.device("xpu", 0)


@pytest.fixture
def with_triton():
    if reason := why_no_triton():
        pytest.skip(reason)


@pytest.fixture
def without_triton(monkeypatch):
    for module in ("", ".device"):
        monkeypatch.setattr(f"ipex_lowbit.backends.xpu{module}.why_no_triton", lambda: "switched off")


@pytest.fixture
def counter(simulator, with_triton, untested_paths, monkeypatch):
    """The simulator, on which Triton's kernels are counted and not run, and every self-test passes."""
    monkeypatch.setattr(simulated_xpu, "interpret", simulated_xpu.skip_kernel)
    monkeypatch.setattr(verification, "_problem", lambda *args: None)
    return simulator


@pytest.fixture
def untested_paths(monkeypatch):
    """Forgets the self-tests' verdicts for one test."""
    monkeypatch.setattr(verification, "verdicts", {})
