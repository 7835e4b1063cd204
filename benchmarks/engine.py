"""What the engine costs beside the kernels: Python for each token, padding, masks, the scheduler and the proofs."""

import argparse
import ctypes
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import psutil
import torch
import transformers
from fused import require_engine
from generation import Rows, load, ratios

from ipex_lowbit import explain, optimize_model
from ipex_lowbit.backends import cpu
from ipex_lowbit.fusion.verdicts import Verdicts
from ipex_lowbit.measure.speed import decode_rate, peak_memory, seconds
from ipex_lowbit.measure.table import table


def time_inside(owner: Any, name: str, work: Callable[[], Any]) -> tuple[float, float]:
    """The seconds that `work` takes, and how many of them pass inside the function `owner.name`."""
    function, inside, clock = getattr(owner, name), [], time.perf_counter

    def timed(*args: Any) -> Any:
        start, result = clock(), function(*args)
        inside.append(clock() - start)
        return result

    with mock.patch.object(owner, name, timed):
        return seconds(work), sum(inside)


def python(rounds: int) -> Rows:
    """The time outside the native core, in a call of 64 tokens less a call of one."""

    def outside(tokens: int, **options: Any) -> float:
        whole, inside = time_inside(cpu.core(), "step", partial(decode_rate, load("135M"), tokens, **options))
        return 1e3 * (whole - inside)

    for label, options in {
        "greedy": {},
        "top-k and top-p": {"do_sample": True, "top_k": 50, "top_p": 0.9, "temperature": 0.8},
        "greedy with a processor of the caller's": {"logits_processor": [lambda ids, scores: scores]},
    }.items():
        each = median((outside(64, **options) - outside(1, **options)) / 63 for _ in range(3 * rounds))
        yield {"measure": f"135M, {label}, ms of Python for each token", "value": each}
    yield {"measure": "135M, ms of Python for each call", "value": median(outside(1) for _ in range(3 * rounds))}


def padded(lengths: list[int]) -> dict[str, torch.Tensor]:
    mask = (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(3, 1000, mask.shape) * mask, "attention_mask": mask}


def padding(rounds: int) -> Rows:
    model = load("135M")
    ways = {
        "first token": partial(model.generate, max_new_tokens=1, do_sample=False),
        "plain forward": partial(model, logits_to_keep=1),
    }
    for label, run in ways.items():
        batches = {"1,024 tokens": [1024], "with seven padded prompts of 32": [1024, *[32] * 7]}
        contenders = {
            f"135M, {label}, {name}, s": partial(seconds, partial(run, **padded(lengths)))
            for name, lengths in batches.items()
        }
        yield from ratios(contenders, rounds)


def prefill_megabytes(window: int | None, lengths: list[int], generates: bool) -> float:
    """Four layers of the 135M's sizes, with random weights."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.MistralConfig(**sizes, num_hidden_layers=4, vocab_size=1000, sliding_window=window)
    model = optimize_model(transformers.MistralForCausalLM(config).eval())
    run = partial(model.generate, max_new_tokens=1, pad_token_id=0) if generates else partial(model, logits_to_keep=1)
    run(**padded([20, 10]))
    inputs = padded(lengths)
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise what the conversion has freed would hide the first megabytes.
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    run(**inputs)
    require_engine(model)
    return (peak_memory() - before) / 1e6


def memory(rounds: int) -> Rows:
    def in_a_new_process(*arguments: Any) -> float:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(prefill_megabytes, *arguments).result()

    for label, window, others in (("a window of 512", 512, []), ("beside a padded prompt of 32", None, [32])):
        for way in ("generate", "forward"):
            contenders = {
                f"MB added by {way}, {tokens:,} tokens, {label}": partial(
                    in_a_new_process, window, [tokens, *others], way == "generate"
                )
                for tokens in (2000, 20000)
            }
            yield from ratios(contenders, 1)


def scheduler(rounds: int) -> Rows:
    model, lengths = load("135M"), [16 + 16 * number for number in range(16)]
    prompts = [torch.randint(3, 1000, (length,)).tolist() for length in lengths]
    options = {"max_new_tokens": 64, "min_new_tokens": 64, "do_sample": False}
    ways = {
        "generate on each": lambda: [model.generate(torch.tensor([each]), **options) for each in prompts],
        "generate_batch": partial(model.generate_batch, prompts, **options),
    }
    label = "135M, 16 prompts of 16 to 256 tokens, {}, new tokens/s"
    yield from ratios(
        {label.format(name): lambda run=run: 16 * 64 / seconds(run) for name, run in ways.items()}, rounds
    )


def proofs(rounds: int) -> Rows:
    """A proof reads no weight, so the model needs none."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        large = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=80)).eval()
    optimize_model(large, None)
    _, took = time_inside(Verdicts, "require", partial(explain, large))
    require_engine(large)
    yield {"measure": "proving the 80 layers of a Llama 70B, s", "value": took}


def main() -> None:
    suites = {each.__name__: each for each in (python, padding, memory, scheduler, proofs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for name in args.only:
        rows = list(suites[name](args.rounds))
        require_engine(load("135M"))
        print(table(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
