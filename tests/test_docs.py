"""The code in the manual runs, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import tiny

from ipex_lowbit.models import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RECIPES = ROOT / "docs/recipes.md"
BLOCKS = [
    (page.name, code)
    for page in PAGES
    if page != RECIPES
    for code in re.findall(r"(?s)```python\n(.*?)```", page.read_text())
    if "import OpenAI" not in code  # tests/serve/test_process.py runs those against a server.
]


@pytest.mark.hub
@pytest.mark.parametrize(("page", "code"), BLOCKS, ids=[page for page, _ in BLOCKS])
def test_code_runs_fused(page, code, monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    names = {}
    exec(compile(code, page, "exec"), names)
    tiny.assert_fused(names["model"])


@pytest.mark.hub
@pytest.mark.parametrize(
    ("title", "printed"),
    [
        ("Embeddings for search", ""),  # It has its own assertion.
        ("Speech to text", r"(?s)1\n00:00:00,000 --> .*station.* 0\.00 .*station"),
        ("A LoRA adapter", r"I am Pebble\.\n"),
        ("Evaluation", r"low-bit \| cpu-\S+ +\| \d+ +\| 0\.00"),
    ],
)
def test_recipes(title, printed, run, capsys, monkeypatch, tmp_path):
    """Runs a recipe's Python and its commands in order, in a folder with the files that it names."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/fixtures/speech.ogg", tmp_path)
    Path("sample.txt").write_text((ROOT / "LICENSE").read_text()[200:600])
    section = RECIPES.read_text().split(f"\n## {title}\n")[1].partition("\n##")[0]
    names, output = {}, ""
    for language, code in re.findall(r"(?s)```(\w+)\n(.*?)```", section):
        if language == "python":
            exec(compile(code, title, "exec"), names)
            output += capsys.readouterr().out
        else:
            output += "".join(run(*shlex.split(line.removeprefix("ipex-lowbit "))).out for line in code.splitlines())
    assert re.search(printed, output)
    if "model" in names:
        tiny.assert_fused(names["model"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
