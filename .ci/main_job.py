"""The main job, from whatever copy of the package is installed: main_job.py BACKEND-PREFIX"""

import sys
from pathlib import Path

from transformers import AutoTokenizer

import ipex_lowbit

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = ipex_lowbit.AutoModelForCausalLM.from_pretrained(name, load_in_low_bit="sym_int8")
tokenizer = AutoTokenizer.from_pretrained(name)
answer = tokenizer.decode(
    model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=2)[0]
)
report, package = ipex_lowbit.explain(model), Path(ipex_lowbit.__file__).parent
print(package, report.backend, repr(answer))
assert (
    "Paris" in answer
    and report.backend.startswith(sys.argv[1])
    and report.fused_blocks == 30
    and not report.fallback_calls
)
assert package.parent == Path.cwd() and (package / "py.typed").exists()
