"""`run` starts a tool as Python would."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ipex_lowbit.cli import main

SHOW = "import json, sys\nprint(json.dumps([__name__, __file__, sys.argv, sys.path[0]]))\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """`run` leaves the process as the tool's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", sys.argv[:])
    monkeypatch.setattr("sys.path", ["ours", *sys.path])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    Path("bin").mkdir()


def script(name, text):
    Path(name).write_text(text)
    Path(name).chmod(0o755)


@pytest.mark.parametrize("start", [["bin/show.py"], ["-m", "bin.show"]])
def test_a_script_and_a_module_see_what_python_shows_them(run, start, monkeypatch):
    script("bin/show.py", SHOW)
    command = [*start, "--help", "--", "a b"]
    assert json.loads(run("run", *command).out) == json.loads(subprocess.check_output([sys.executable, *command]))
    monkeypatch.delitem(sys.modules, "bin", raising=False)


@pytest.mark.skipif(os.name == "nt", reason="Windows starts no script by its first line")
def test_a_script_on_the_path(run):
    script("bin/show", f"#!/usr/bin/env python3\n{SHOW}")
    assert json.loads(run("run", "show", "-x").out) == json.loads(subprocess.check_output(["show", "-x"]))
    script("bin/other", "#!/bin/sh\necho hello\n")
    assert "not a Python script" in run("run", "other", status=1).err


def test_an_entry_point_gives_its_status(tmp_path):
    Path("counter-1.dist-info").mkdir()
    Path("counter-1.dist-info/METADATA").write_text("Name: counter\nVersion: 1\n")
    Path("counter-1.dist-info/entry_points.txt").write_text("[console_scripts]\ncount-arguments = counting_tool:main\n")
    script("counting_tool.py", "import sys\nmain = lambda: len(sys.argv)\n")
    sys.path.append(str(tmp_path))
    with pytest.raises(SystemExit, match="3"):
        main(["run", "count-arguments", "--help", "me"])
    assert (Path(sys.argv[0]).name, str(Path(sys.argv[0]).parent)) == ("count-arguments", sys.path[0])


@pytest.mark.parametrize("text", ["raise ValueError('its own')", "import absent_module", "def"])
def test_a_traceback_is_the_tools_own(run, text):
    script("tool.py", text)
    assert run("run", "tool.py", status=1).err == subprocess.run([sys.executable, "tool.py"], stderr=-1).stderr.decode()


@pytest.mark.parametrize(
    ("tool", "message"), [("absent.py", "not a file"), ("-m", "name of a module"), ("-m absent", "No module named")]
)
def test_an_unknown_tool_is_one_line(run, tool, message):
    (line,) = run("run", *tool.split(), status=1).err.splitlines()
    assert line.startswith("ipex-lowbit: error: ") and message in line


def test_a_tool_opens_our_folder_in_a_real_process(run, llama_folder):
    run("convert", llama_folder, "low")
    script(
        "tool.py",
        "import transformers\n"
        "model = transformers.AutoModelForCausalLM.from_pretrained('low')\n"
        "import ipex_lowbit\n"
        "assert set(ipex_lowbit.__all__) <= set(dir(ipex_lowbit))\n"
        "print(ipex_lowbit.explain(model).fused_blocks)\n"
        "raise SystemExit(7)\n",
    )
    done = subprocess.run([sys.executable, "-m", "ipex_lowbit", "run", "tool.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "2\n"), done.stderr
