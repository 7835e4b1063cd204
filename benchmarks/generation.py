"""generate() beyond one greedy sequence: long contexts, batches, sampling, threads, lookahead, and reloading."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from fused import require_engine
from peer import llama_bench, model_name
from transformers import AutoTokenizer

from ipex_lowbit import AutoModelForCausalLM, optimize_model
from ipex_lowbit.kv import cache_bytes
from ipex_lowbit.measure.speed import Worker, decode_rate, median_ratio, peak_memory, prefill_rate, seconds, take_turns
from ipex_lowbit.measure.table import table

Rows = Iterator[dict[str, Any]]
PASSAGE = (
    "The harbour lies at the mouth of a narrow river, sheltered from the west by a long spit of shingle. Fishing boats "
    "have used it for six hundred years, though the channel silts up every winter and has to be dredged each spring. "
    "The lighthouse at the end of the quay was built in 1841 and is still lit every night. In summer a ferry goes to "
    "the island twice a day, carrying walkers, bicycles and the post. The town behind the harbour has a market on "
    "Tuesdays, two churches, a small museum of boat building and a school with about ninety pupils."
)
LOADED: dict[str, Any] = {}


def load(size: str) -> Any:
    if size not in LOADED:
        LOADED[size] = AutoModelForCausalLM.from_pretrained(model_name(size), load_in_low_bit="sym_int4")
        decode_rate(LOADED[size], 4)
    return LOADED[size]


def ratios(contenders: dict[str, Callable[[], float]], rounds: int) -> Rows:
    """Each contender against the first."""
    results, first = take_turns(contenders, rounds), next(iter(contenders))
    for name, values in results.items():
        yield {"measure": name, "value": median(values), "ratio": median_ratio(values, results[first])}


def long_context(args: argparse.Namespace) -> Rows:
    def rate(kv_cache: str) -> float:
        return decode_rate(optimize_model(load("135M"), kv_cache=kv_cache), depth=4096)

    formats, contenders = ("fp16", "sym_int8", "fp8", "sym_int4"), dict[str, Callable[[], float]]()
    if args.peer:
        flags = ("-p", 0, "-n", 64, "-d", 4096, "-fa", 1, "-ctk", "q8_0", "-ctv", "q8_0")
        contenders["llama.cpp, q8_0 cache, tokens/s after 4,096"] = partial(
            llama_bench, args.peer, "135M", "sym_int4", torch.get_num_threads(), *flags
        )
    yield from ratios(
        contenders | {f"{name} cache, tokens/s after 4,096": partial(rate, name) for name in formats}, args.rounds
    )

    def size(kv_cache: str) -> float:
        return (
            cache_bytes(
                optimize_model(load("135M"), kv_cache=kv_cache)(torch.randint(1000, (1, 1024)), logits_to_keep=1).cache
            )
            / 1e6
        )

    yield from ratios({f"{name} cache, MB at 1,024": partial(size, name) for name in formats}, 1)
    optimize_model(load("135M"), kv_cache="fp16")


def prefill_megabytes(model: Any, tokens: int) -> float:
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak of the load.
    prefill_rate(model, tokens)
    return (peak_memory() - before) / 1e6


def memory(args: argparse.Namespace) -> Rows:
    def added(tokens: int) -> float:
        with Worker(
            model_name("135M"), torch.get_num_threads(), load_in_low_bit="sym_int4", kv_cache="sym_int8"
        ) as worker:
            worker.warm_up()
            worker.measure(require_engine)
            return worker.measure(prefill_megabytes, tokens)

    yield from ratios({f"MB added by a prefill of {tokens:,}": partial(added, tokens) for tokens in (800, 8000)}, 1)


def batch(args: argparse.Namespace) -> Rows:
    yield from ratios(
        {f"1.7B, batch of {n}, tokens/s": partial(decode_rate, load("1.7B"), 32, n) for n in (1, 8)}, args.rounds
    )


def sampling(args: argparse.Namespace) -> Rows:
    greedy = partial(decode_rate, load("135M"))
    sampled = partial(greedy, do_sample=True, top_k=50, top_p=0.9, temperature=0.8)
    yield from ratios({"135M, greedy, tokens/s": greedy, "135M, top-k and top-p, tokens/s": sampled}, 3 * args.rounds)


def threads(args: argparse.Namespace) -> Rows:
    def rate(count: int) -> float:
        torch.set_num_threads(count)
        return prefill_rate(load("1.7B"))

    usual = torch.get_num_threads()
    yield from ratios({f"1.7B, prefill on {n} threads, tokens/s": partial(rate, n) for n in (1, 2)}, args.rounds)
    torch.set_num_threads(usual)


def lookahead(args: argparse.Namespace) -> Rows:
    chat = [{"role": "user", "content": f"Rewrite this passage word for word, but change 1841 to 1851.\n\n{PASSAGE}"}]
    inputs = AutoTokenizer.from_pretrained(model_name("1.7B")).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    answers: list[list[int]] = []

    def rate(draft: int) -> float:
        took = seconds(
            lambda: answers.append(load("1.7B").generate(**inputs, max_new_tokens=128, lookahead=draft)[0].tolist())
        )
        return (len(answers[-1]) - inputs["input_ids"].shape[1]) / took

    load("1.7B")
    yield from ratios({f"1.7B, editing, lookahead={n}, tokens/s": partial(rate, n) for n in (0, 7)}, args.rounds)
    yield {"measure": "the same text in every run", "value": all(answer == answers[0] for answer in answers)}


def loading(args: argparse.Namespace) -> Rows:
    peaks: dict[str, list[float]] = {}

    def timed(label: str, name: str, **options: Any) -> float:
        with Worker(name, torch.get_num_threads(), **options) as worker:
            peaks.setdefault(label, []).append(worker.load.peak_bytes / 1e6)
            return worker.load.seconds

    with tempfile.TemporaryDirectory() as folder:
        load("1.7B").save_low_bit(folder)
        ways: dict[str, dict[str, Any]] = {
            "quantizing to sym_int4": {"name": model_name("1.7B"), "load_in_low_bit": "sym_int4"},
            "stock float32": {"name": model_name("1.7B"), "dtype": torch.float32},
            "reloading sym_int4": {"name": folder},
        }
        yield from ratios(
            {f"1.7B, {label}, s": partial(timed, label, **way) for label, way in ways.items()}, args.rounds
        )
    yield from ({"measure": f"1.7B, {label}, peak MB", "value": median(values)} for label, values in peaks.items())


def main() -> None:
    suites = {each.__name__: each for each in (long_context, memory, batch, sampling, threads, lookahead, loading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--peer", type=Path, help="as for speed.py")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for name in args.only:
        rows = list(suites[name](args))
        for model in LOADED.values():
            require_engine(model)
        print(table(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
