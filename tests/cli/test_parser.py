"""Help and usage errors come without the slow imports."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from ipex_lowbit import __version__
from ipex_lowbit.cli import parser
from ipex_lowbit.formats import FORMATS
from ipex_lowbit.quantize.config import ROLES
from ipex_lowbit.state.codecs import CODECS

SCRIPT = Path(sysconfig.get_path("scripts"), "ipex-lowbit.exe" if os.name == "nt" else "ipex-lowbit")
MODULE = [sys.executable, "-m", "ipex_lowbit"]


@pytest.mark.parametrize(
    ("command", "status", "text"),
    [
        ([SCRIPT, "--help"], 0, "transcribe"),
        ([SCRIPT, "--version"], 0, __version__),
        ([SCRIPT, "serve", "model", "--port", "65536"], 2, "must be at most 65535"),
        ([SCRIPT, "run", "--help"], 0, "-m module"),
        ([SCRIPT, "run", "no-such-tool"], 1, "'no-such-tool' is not a file"),
        ([*MODULE, "convert", "--help"], 0, "sym_int4"),
        ([sys.executable, "-Bmipex_lowbit"], 2, "required: command"),
    ],
)
def test_nothing_slow_is_imported(command, status, text):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == status and text in done.stdout + done.stderr
    lines = (line for line in done.stderr.splitlines() if line.startswith("import time:"))
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "ipex_lowbit" in imported and not imported & {"torch", "transformers", "numpy", "huggingface_hub"}


@pytest.mark.parametrize(
    "start", [["program.py", "ipex-lowbit"], ["-m", "program", "ipex_lowbit"], ["-m", "tools.main"]]
)
def test_any_other_program_imports_it_all_at_once(start, tmp_path):
    """The torch here ends the process, which saves the seconds that the real one takes."""
    (tmp_path / "tools").mkdir()
    (tmp_path / "torch.py").write_text("raise SystemExit(42)")
    for name in ("program.py", "tools/__init__.py"):
        (tmp_path / name).write_text("import ipex_lowbit")
    assert subprocess.run([sys.executable, *start], cwd=tmp_path).returncode == 42


def test_the_names_in_help_are_the_real_ones():
    assert (tuple(FORMATS), tuple(CODECS), ROLES) == (parser.WEIGHT_FORMATS, parser.CACHE_FORMATS, parser.ROLES)


@pytest.mark.parametrize("tool", [["tool", "--help", "--", "-h"], ["-m", "tool", "--version"], ["-mtool"]])
def test_a_tools_arguments_are_untouched(tool):
    assert parser.parse(["run", *tool]).tool == parser.parse(["run", "--", *tool]).tool == tool
