"""llama.cpp as a contender."""

import json
import subprocess
from pathlib import Path

GGUF_TYPES = {"sym_int4": "q4_0", "sym_int8": "q8_0"}


def model_name(size: str) -> str:
    return "ibm-granite/granite-3.1-1b-a400m-instruct" if size == "moe" else f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def llama_bench(folder: Path, size: str, low_bit: str, threads: int, *arguments: object) -> float:
    """Tokens per second of one test. The folder holds bin/llama-bench and models/<size>-<type>.gguf."""
    model = folder / "models" / f"{size}-{GGUF_TYPES[low_bit]}.gguf"
    command = [folder / "bin" / "llama-bench", "-m", model, "-t", threads, "-r", 1, "-o", "json", *arguments]
    (result,) = json.loads(subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout)
    return float(result["avg_ts"])
