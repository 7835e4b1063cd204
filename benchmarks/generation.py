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
from peer import add_peer_flags, model_name, peers_of
from transformers import AutoTokenizer

from ipex_lowbit import AutoModelForCausalLM, optimize_model
from ipex_lowbit.measure.speed import (
    Limits,
    Worker,
    decode_rate,
    median_ratio,
    peak_memory,
    prefill_rate,
    seconds,
    take_turns,
    token_work,
)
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

    def size(kv_cache: str) -> float:
        model = optimize_model(load("135M"), kv_cache=kv_cache)
        cache = model(torch.randint(1000, (1, 4096)), logits_to_keep=1).cache
        return sum(rows.nbytes for layer in cache.layers for rows in layer.encoded())

    threads, sizes = torch.get_num_threads(), {name: size(name) for name in ("fp16", "sym_int8", "fp8", "sym_int4")}
    contenders: dict[str, Callable[[], float]] = {
        f"{peer.name}, q8_0 cache": partial(peer.rate_at_depth, "135M", "sym_int4", threads, 4096, 64)
        for peer in args.peers
    }
    contenders |= {name: partial(rate, name) for name in sizes}
    results = take_turns(contenders | {"limit": Limits(threads).bytes_per_second}, args.rounds)
    for name in contenders:
        row = {"135M, decode after 4,096": name, "tokens/s": median(results[name])}
        if name in sizes:
            row |= {
                f"/ {peer.name}": median_ratio(results[name], results[each])
                for peer, each in zip(args.peers, results, strict=False)
            }
            read = token_work(load("135M")).weight_bytes + sizes[name]
            row |= {
                "cache MB": sizes[name] / 1e6,
                "of bandwidth": f"{read * median_ratio(results[name], results['limit']):.0%}",
            }
        yield row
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
    """At best a batch costs the time of reading the weights once, or that of its arithmetic if that is longer."""
    model, limits, batches = load("1.7B"), Limits(torch.get_num_threads()), (1, 2, 4, 8, 16)
    contenders: dict[Any, Callable[[], float]] = {n: partial(decode_rate, model, 32, n) for n in batches}
    contenders |= {"prefill": partial(prefill_rate, model)}
    contenders |= {"bandwidth": limits.bytes_per_second, "peak": limits.multiply_adds_per_second}
    results, work = take_turns(contenders, args.rounds), token_work(model)
    for n in batches:
        best = [min(n * one, prefill) for one, prefill in zip(results[1], results["prefill"], strict=True)]
        multiplies = work.layer_multiplies + work.head_multiplies
        yield {
            "1.7B, rows": n,
            "tokens/s": median(results[n]),
            "of the lesser of rows x one row and prefill": median_ratio(results[n], best),
            "of bandwidth": f"{work.weight_bytes / n * median_ratio(results[n], results['bandwidth']):.0%}",
            "of multiply-add peak": f"{multiplies * median_ratio(results[n], results['peak']):.0%}",
        }
    yield {"1.7B, rows": "prefill of 512", "tokens/s": median(results["prefill"])}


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
    add_peer_flags(parser)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    args.peers = peers_of(parser, args)
    for name in args.only:
        rows = list(suites[name](args))
        for model in LOADED.values():
            require_engine(model)
        print(table(rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
