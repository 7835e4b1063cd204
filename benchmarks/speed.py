"""Prefill, decode, load time and memory of SmolLM2, beside stock transformers and the peers, taking turns."""

import argparse
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from fused import require_engine
from peer import GGUF_TYPES, Peer, add_peer_flags, model_name, peers_of

from ipex_lowbit.measure.speed import Limits, Worker, decode_rate, median_ratio, prefill_rate, take_turns
from ipex_lowbit.measure.table import table


def measure(size: str, args: argparse.Namespace, peers: list[Peer], limits: Limits) -> Iterator[dict[str, Any]]:
    def labels(name: str) -> list[tuple[Peer, str]]:
        return [(peer, f"{peer.name} {GGUF_TYPES[name].upper()}") for peer in peers if name in GGUF_TYPES]

    options: dict[str, dict[str, Any]] = {name: {"load_in_low_bit": name} for name in args.low_bit}
    if args.stock:
        options["stock float32"] = {"dtype": torch.float32}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(Worker(model_name(size), args.threads, **each)) for name, each in options.items()
        }
        prefill: dict[str, Callable[[], float]] = {"limit": limits.multiply_adds_per_second}
        decode: dict[str, Callable[[], float]] = {"limit": limits.bytes_per_second}
        for name, worker in workers.items():
            worker.warm_up()
            prefill[name], decode[name] = (
                partial(worker.measure, prefill_rate, 512),
                partial(worker.measure, decode_rate, 64),
            )
            for peer, label in labels(name):
                rate = partial(peer.rate, size, name, args.threads)
                prefill[label], decode[label] = partial(rate, "-p", 512, "-n", 0), partial(rate, "-p", 0, "-n", 64)
        rates = {"prefill": take_turns(prefill, args.rounds), "decode": take_turns(decode, args.rounds)}
        for name in args.low_bit:
            workers[name].measure(require_engine)
    for name in list(prefill)[1:]:
        row: dict[str, Any] = {
            "model": size,
            "engine": name,
            **{phase: median(each[name]) for phase, each in rates.items()},
        }
        for peer, label in labels(name):
            row |= {f"{phase} / {peer.name}": median_ratio(each[name], each[label]) for phase, each in rates.items()}
        if name in args.low_bit[1:]:
            first = args.low_bit[0]
            row |= {f"{phase} / {first}": median_ratio(each[name], each[first]) for phase, each in rates.items()}
        if name in workers:
            load = workers[name].load
            for phase, work, limit in (
                ("prefill", load.token.layer_multiplies, "multiply-add peak"),
                ("decode", load.token.weight_bytes, "bandwidth"),
            ):
                row[f"of {limit}"] = f"{work * median_ratio(rates[phase][name], rates[phase]['limit']):.0%}"
            row |= {
                "weights MB": load.weight_bytes / 1e6,
                "load s": load.seconds,
                "load peak MB": load.peak_bytes / 1e6,
                "backend": load.backend,
            }
        yield row
    bandwidth, peak = (median(rates[phase]["limit"]) / 1e9 for phase in ("decode", "prefill"))
    print(f"{size}: the machine read {bandwidth:.0f} GB/s and did {peak:.0f} G int8 multiply-adds/s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_peer_flags(parser)
    parser.add_argument("--sizes", nargs="+", default=["135M", "1.7B"])
    parser.add_argument("--low-bit", nargs="+", default=list(GGUF_TYPES), metavar="FORMAT")
    parser.add_argument("--stock", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    args = parser.parse_args()
    peers, limits = peers_of(parser, args), Limits(args.threads)
    rows = [row for size in args.sizes for row in measure(size, args, peers, limits)]
    print(table(rows))
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
