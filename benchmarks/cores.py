"""How evenly a step is shared among many threads, and how often they meet. It runs on one core."""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from ipex_lowbit import optimize_model
from ipex_lowbit.measure.stages import busy_share, stages_of
from ipex_lowbit.measure.table import table

# One layer of each, with random weights. A small vocabulary keeps the head's share of the work near its real one.
ONE_LAYER = {"num_hidden_layers": 1, "vocab_size": 3072, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "SmolLM2-1.7B": transformers.LlamaConfig(hidden_size=2048, intermediate_size=8192, **ONE_LAYER),
    "Llama 3 8B": transformers.LlamaConfig(
        hidden_size=4096, intermediate_size=14336, num_key_value_heads=8, **ONE_LAYER
    ),
    "Qwen3-30B-A3B": transformers.Qwen3MoeConfig(head_dim=128, **ONE_LAYER),
}
STEPS = {
    "one token": {"depth": 128},
    "one token after 4,096": {"depth": 4096},
    "a batch of 16": {"batch": 16, "depth": 128},
    "a prompt of 512": {"tokens": 512},
}


def measure(name: str, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    model = optimize_model(transformers.AutoModelForCausalLM.from_config(CONFIGS[name]))
    for label, step in STEPS.items():
        row: dict[str, Any] = {"widths of": name, "step": label}
        for threads in args.threads:
            stages = stages_of(model, threads, rounds=args.rounds, **step)
            row |= {f"stages, {threads}": len(stages), f"busy, {threads}": f"{busy_share(stages, threads):.0%}"}
        if args.stages:
            print(table([each._asdict() for each in stages]), end="\n\n")
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", nargs="+", type=int, default=[16, 64])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--stages", action="store_true", help="also print each stage, for the last number of threads")
    args = parser.parse_args()
    with torch.no_grad():
        print(table([row for name in CONFIGS for row in measure(name, args)]))


if __name__ == "__main__":
    main()
