"""KL divergence from float32 against size, for our formats beside GGUF files of the same model."""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from fused import require_fused
from transformers import AutoTokenizer

from ipex_lowbit import AutoModelForCausalLM, explain
from ipex_lowbit.measure.quality import compare, log_probabilities
from ipex_lowbit.measure.table import table
from ipex_lowbit.measure.text import read_text, token_windows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--low-bit", nargs="*", default=["rot4", "rot3", "sym_int4"], metavar="FORMAT")
    parser.add_argument("--gguf", nargs="*", default=[], type=Path, help="files named <model>-<type>.gguf")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    windows = {path.name: token_windows(tokenizer, read_text(path), 512, 8) for path in args.texts}
    stock = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    reference = {name: [log_probabilities(stock, window) for window in own] for name, own in windows.items()}
    del stock

    def scores(model: Any) -> dict[str, float]:
        found = {f"KL, {name}": compare(model, reference[name], own).kl for name, own in windows.items()}
        require_fused(model)
        return found

    def rows() -> Iterator[dict[str, Any]]:
        for name in args.low_bit:
            start = time.perf_counter()
            model = AutoModelForCausalLM.from_pretrained(args.model, load_in_low_bit=name)
            took, size = time.perf_counter() - start, explain(model).weight_bytes
            yield {"format": name, "by": "ipex_lowbit", "MB": size / 1e6, **scores(model), "seconds to make": took}
        for path in args.gguf:
            model = AutoModelForCausalLM.from_pretrained(path, load_in_low_bit="auto")
            size = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)
            yield {"format": path.stem.rpartition("-")[2], "by": "llama.cpp", "MB": size / 1e6, **scores(model)}

    found = list(rows())
    print(table(found))
    if args.json:
        args.json.write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
