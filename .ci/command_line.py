"""Each command of the installed `ipex-lowbit`, on a real model: command_line.py FOLDER-OF-SmolLM2-135M-Instruct"""

import json
import subprocess
import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

original, saved = sys.argv[1], "модель in 8 bits"
question = "Привет, как дела?"  # The model echoes this, and no token of its answer is a near tie.


def run(*arguments: str, typed: bytes = b"") -> tuple[str, str]:
    done = subprocess.run(["ipex-lowbit", *arguments], input=typed, capture_output=True, check=False)
    output, errors = done.stdout.decode().replace("\r\n", "\n"), done.stderr.decode(errors="replace")
    assert done.returncode == 0 and "Warning" not in errors, errors
    return output.strip(), errors


def stock_answer(text: str) -> str:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(original, dtype="float32"),
        AutoTokenizer.from_pretrained(original),
    )
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=8, do_sample=False)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


greedy = ("--temperature", "0", "--max-new-tokens", "8", "--threads", "2")
expected = stock_answer(question)
assert not expected.isascii(), "the answer must test the encoding of the output"
answer, summary = run("generate", original, "--low-bit", "sym_int8", "--prompt", question, *greedy)
assert answer == expected and "| cpu-" in summary, (answer, expected, summary)
print("generate gives the answer of stock transformers:", ascii(answer))

for source in (original, saved):  # The second replaces the folder that it reads.
    report, _ = run("convert", source, saved, "--low-bit", "sym_int8")
    assert "cpu-" in report and "30 of 30" in report, report
answer, summary = run("chat", saved, *greedy, typed=f"{question}\r\n".encode("utf-8-sig"))
assert answer == expected and "| cpu-" in summary, (answer, expected, summary)
print("chat gives it too, after convert")

Path("text.txt").write_text("The quick brown fox jumps over the lazy dog near the café.\n" * 9, encoding="utf-16")
ours, _ = json.loads(run("eval", saved, "--reference", original, "--text", "text.txt", "--json")[0])
assert ours["backend"].startswith("cpu-") and 0 < ours["kl"] < 0.02, ours
ours, _ = json.loads(run("bench", original, "--prompt-tokens", "8", "--new-tokens", "2", "--rounds", "1", "--json")[0])
assert ours["backend"].startswith("cpu-") and ours["load_peak_mb"] > 0, ours
print("eval and bench run on", ours["backend"])
