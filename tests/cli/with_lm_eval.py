"""The recipe for lm-evaluation-harness, which `.ci/check-models` runs in a throwaway environment."""

import json
import re
import shlex
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHOICES = ["Paris", "Rome", "ice", "four"]
QUESTIONS = ["The capital of France is", "The capital of Italy is", "Water freezes into", "One, two, three,"]
TASK = """
task: quiz
dataset_path: json
dataset_kwargs: {data_files: {test: quiz.jsonl}}
test_split: test
output_type: multiple_choice
process_docs: !function probe.report_at_exit
doc_to_text: question
doc_to_choice: choices
doc_to_target: label
metric_list: [{metric: acc}]
"""
PROBE = """
import atexit, gc
from ipex_lowbit import explain

def report_at_exit(documents):
    (model,) = (each for each in gc.get_objects() if type(each).__name__ == "LlamaForCausalLM")
    say = lambda report: print("ran:", report.backend[:3], report.fused_blocks, report.fallback_calls)
    atexit.register(lambda: say(explain(model)))
    return documents
"""


def test_the_harness_scores_the_low_bit_model(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    venv.create("tools", with_pip=True)
    site = next(Path("tools").glob("lib/*/site-packages"))
    (site / "ours.pth").write_text(f"{sysconfig.get_path('purelib')}\n{ROOT}\n")
    subprocess.run(["tools/bin/python", "-m", "pip", "install", "--quiet", "lm_eval"], check=True)
    Path("tasks").mkdir()
    Path("tasks/quiz.yaml").write_text(TASK)
    Path("tasks/probe.py").write_text(PROBE)
    rows = ({"question": each, "choices": CHOICES, "label": label} for label, each in enumerate(QUESTIONS))
    Path("quiz.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    convert, harness = re.findall(r"(?m)^ipex-lowbit ((?:convert|run) .*)", (ROOT / "docs/recipes.md").read_text())
    run(*shlex.split(convert))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    output = subprocess.check_output(["tools/bin/python", "-m", "ipex_lowbit", *shlex.split(harness)], text=True)
    print(output, file=sys.stderr)
    assert re.search(r"quiz.*acc.*\| *1\|", output) and "ran: cpu 30 0" in output
