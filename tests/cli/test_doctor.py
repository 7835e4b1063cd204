"""`doctor`, and the report that it writes for a bug report."""

import getpass
import platform
import re
from pathlib import Path

import pytest

from ipex_lowbit.backends import verification
from ipex_lowbit.backends.cpu import self_test
from ipex_lowbit.cli import doctor, main
from ipex_lowbit.cli.privacy import anonymous
from ipex_lowbit.formats import FORMATS
from ipex_lowbit.measure import checkup


@pytest.fixture(autouse=True)
def short_benchmark(monkeypatch, tmp_path):
    monkeypatch.setattr(checkup, "_TIMED", checkup._SMALL)
    monkeypatch.setattr(checkup, "_PROMPT_TOKENS", 9)
    monkeypatch.setattr(checkup, "_NEW_TOKENS", 5)
    monkeypatch.chdir(tmp_path)


def test_the_report_is_one_file(tmp_path, capsys):
    for _ in range(2):
        assert main(["doctor", "--report"]) == 0
    (path,) = tmp_path.iterdir()
    text = path.read_text()
    assert re.search(r"(?s)torch +2.*portable kernels +ok.*cpu decode +\d+\.\d tokens/s.*decode loop engine", text)
    assert text.count("cpu decode") == 1 and path.name in capsys.readouterr().out


def test_it_covers_a_gpu(counter):
    assert main(["doctor", "--report", "mine.txt"]) == 0
    text = Path("mine.txt").read_text()
    assert "driver version 1.2.3" in text and "serial" not in text
    for path in (*(f"for {name} " for name in FORMATS), "cache sym int4", "delta net", "routing", "SDPA", "graph"):
        assert re.search(rf"xpu:0: .*{path.replace('_', '.')}.* ok\n", text), path
    assert re.search(r"(?s)xpu:0 decode +\d.*xpu:0 explain +decode graph replayed", text)


def test_a_failure_is_reported_without_names(monkeypatch, tmp_path):
    def fail(device):
        raise OSError(f"cannot write {tmp_path}/diary/core.so for {getpass.getuser()} on {platform.node()}")
        yield

    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "ada-desk.lan")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setattr(doctor, "benchmark", fail)
    monkeypatch.setattr(self_test, "failure", lambda core: f"see {Path.home()}/diary/log.txt")
    assert main(["doctor", "--report", "mine.txt"]) == 1
    text = Path("mine.txt").read_text()
    assert (
        "FAILED: OSError: cannot write .../core.so for <name> on <name>" in text and "FAILED: see .../log.txt" in text
    )
    assert not re.search("ada|diary|hf_secret", text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"C:\Users\Ada King\.triton\main.cpp(3): error", ".../main.cpp(3): error"),
        (r"['cl', 'C:\\Users\\Ada King\\Temp\\main.cpp']", "['cl', '.../main.cpp']"),
        ("g++ -I/opt/acme/include -o/srv/acme/a.so", "g++ -I.../include -o.../a.so"),
        ("in clients/acme/.venv/a.py and 'up/there/b.py'", "in .../a.py and '.../b.py'"),
        ("level_zero/ze_api.h: No such file, at 3 tokens/s", "level_zero/ze_api.h: No such file, at 3 tokens/s"),
    ],
)
def test_paths_keep_only_their_last_part(text, expected, monkeypatch):
    monkeypatch.setattr("os.path.expanduser", lambda path: r"C:\Users\Ada King")
    assert anonymous(text) == expected


@pytest.mark.parametrize("padding", range(520, 600, 7))
def test_a_long_error_is_not_cut_inside_a_path(padding):
    line = f"{'x ' * (padding // 2)} /home/alicesmith/clients/acme-merger/.venv/lib/driver.py {'y ' * 90}"
    assert not re.search("ali|smith|client|acme|merger", anonymous(verification._summary(OSError(line))))


def test_another_file_is_not_overwritten(capsys):
    Path("notes.txt").write_text("mine")
    assert main(["doctor", "--report", "notes.txt"]) == 1 and "no earlier report" in capsys.readouterr().err
    assert Path("notes.txt").read_text() == "mine"
    assert main(["doctor", "--report", "nowhere/report.txt"]) == 1 and "nowhere" in capsys.readouterr().err
